"""Reading a response body as it arrives, within fixed bounds however the server behaves."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from orchestrator.readiness.degenerate import loop_period
from orchestrator.readiness.reply import Reply, dig, error_text, parse_json
from orchestrator.text import MIB

MOST_BYTES = 8 * MIB
# Some servers do not count thoughts against `max_tokens`.
MOST_EXTRA_TOKENS = 20_000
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
    elif reply.budget:
        if document is not None:
            reply.absorb(document)
        if not isinstance(dig(document, "choices", 0, "message"), dict):
            what = "valid JSON" if document is None else "a chat completion"
            reply.fail("broken", f"The reply is not {what}: {text or '(empty)'}")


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
    budget, kept = reply.budget, 0
    for line in lines:
        name, _, data = line.partition(b":")
        data = data.strip()
        if name not in (b"data", b"error") or not data:
            continue
        if data == b"[DONE]":
            return
        event = parse_json(data.decode(errors="replace"))
        if event is None:
            reply.fail("broken", f"The stream holds an event that is not valid JSON: {data.decode(errors='replace')}")
        elif reply.absorb({"error": event} if name == b"error" else event):
            on_token()
        kept += len(data)
        if kept > MOST_BYTES + 1024 * budget:
            raise TooLarge
        if reply.pieces > budget + MOST_EXTRA_TOKENS:
            reply.fail_as_endless()
        if reply.failure:
            return
        # At 20 tokens a second, reading an obvious loop to the end of the budget would cost minutes.
        if reply.pieces % 64 == 63 and (loop_period(reply.content[-600:], at_least=600) or 99) <= 24:
            reply.finish_reason = "repetition"
            return
    if reply.finish_reason is None:
        reply.fail("broken", "The stream ended early, with no finish_reason and no [DONE].")
