"""Reading a response body as it arrives, within fixed bounds however the server behaves."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from orchestrator.readiness.degenerate import loop_period
from orchestrator.readiness.reply import Reply, dig, error_text, parse_json
from orchestrator.readiness.routes import route_at
from orchestrator.text import MIB

MOST_BYTES = 8 * MIB
# Some servers do not count thoughts against `max_tokens`.
MOST_EXTRA_TOKENS = 20_000
COMPLETIONS = "/v1/completions"
_EVENT_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_ABORTS = ("abort", "error", "server_interrupted")


class TooLarge(Exception):
    """The body is far beyond anything that was asked for."""


def read_body(reply: Reply, chunks: Iterator[bytes], on_token: Callable[[], None]) -> None:
    """Fill `reply` in. The body decides whether it is a stream: servers ignore `stream` and mislabel their replies."""
    head = b""
    for chunk in chunks:
        head = (head + chunk).lstrip()
        if len(head) >= 6:
            break
    body = chain([head], chunks)
    try:
        if reply.status == 200 and head.startswith(_EVENT_STARTS):
            _read_events(reply, _lines(body), on_token)
        else:
            _read_whole(reply, body)
    except TooLarge:
        reply.fail("broken", f"The reply passed {MOST_BYTES // MIB} MiB, so reading stopped.")
    if reply.finish_reason in _ABORTS:
        reply.fail("broken", f"The server gave up on the request (finish_reason: {reply.finish_reason}).")


def _read_whole(reply: Reply, chunks: Iterable[bytes]) -> None:
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if len(body) > MOST_BYTES:
            raise TooLarge
    text = body.decode(errors="replace")
    document = parse_json(text)
    reply.document = text if document is None else document
    if not 200 <= (reply.status or 0) < 300:
        reply.fail("status", f"HTTP {reply.status}: {text if document is None else error_text(document)}")
    elif reply.budget and not _is_an_error(reply, document):
        route = route_at(reply.path)
        if not route.reader(reply).whole(document) and reply.path != COMPLETIONS:
            what = "valid JSON" if document is None else route.reply_name
            reply.fail("broken", f"The reply is not {what}: {text or '(empty)'}")


def _is_an_error(reply: Reply, document: Any) -> bool:
    if found := bool(dig(document, "error") or "error" in (dig(document, "object"), dig(document, "type"))):
        reply.fail("refused", f"The reply carried an error under HTTP 200: {error_text(document)}")
    return found


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = bytearray()
    for chunk in chunks:
        # Only the new bytes are searched: a line that never ends would otherwise cost quadratic time.
        *ends, start = chunk.replace(b"\r", b"\n").split(b"\n")
        for end in ends:
            yield bytes(rest + end)
            rest.clear()
        rest += start
        if len(rest) > MOST_BYTES:
            raise TooLarge
    yield bytes(rest)


def _read_events(reply: Reply, lines: Iterable[bytes], on_token: Callable[[], None]) -> None:
    budget, kept, reader, event_name = reply.budget, 0, route_at(reply.path).reader(reply), ""
    for line in lines:
        name, _, data = line.partition(b":")
        text, pieces = data.strip().decode(errors="replace"), reply.pieces
        event_name = text if name == b"event" else event_name
        if name not in (b"data", b"error") or not text:
            continue
        if text == "[DONE]":
            return reader.close(done=True)
        if (event := parse_json(text)) is None:
            reply.fail("broken", f"The stream holds an event that is not valid JSON: {text}")
        elif not _is_an_error(reply, {"error": event} if name == b"error" else event):
            reader.event(event_name, event)
            reply.after_event(event, carried_text=reply.pieces > pieces)
        if reply.pieces > pieces:
            on_token()
        kept += len(data)
        if kept > MOST_BYTES + 1024 * budget:
            raise TooLarge
        if reply.pieces > budget + MOST_EXTRA_TOKENS:
            reply.fail_as_endless()
        if reply.failure or reader.ended:
            return None
        # At 20 tokens a second, reading an obvious loop to the end of the budget would cost minutes.
        if reply.pieces % 64 == 63 and (loop_period(reply.content[-600:], at_least=600) or 99) <= 24:
            reply.finish_reason = "repetition"
            return None
    return reader.close(done=False)
