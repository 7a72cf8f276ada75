"""Reads a log once, and keeps only the lines that could explain a failure."""

import re
from collections.abc import Iterable

from orchestrator.diagnosis.catalogue import Signature, signature_phrases
from orchestrator.diagnosis.milestones import MILESTONES, milestone_among
from orchestrator.diagnosis.phrases import words
from orchestrator.diagnosis.story import Clue, Story
from orchestrator.diagnosis.tracebacks import PREFIX, Raised, Trace, Tracebacks, address_in, writer_of

_COMPOSE_SERVICE = re.compile(r"([A-Za-z][\w.-]{0,80}) +\| ")
_NODE_RANK = re.compile(r"node_rank'?[=:] ?(\d+)")
_LEVEL = re.compile(
    r"\b(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\b|Warning:|^warning:"
    r"|\b[IWEF](?=\d{3,4} \d\d:)"  # PyTorch
    r"|(?<=\d )[DIWE](?= )"  # llama.cpp and Ray's core
)
_ANSWERED = re.compile(
    r'"POST /(?:v1/(?:chat/completions|completions|responses|messages|embeddings)|generate)\S* HTTP/[\d.]+" 200'
)
_MOST_STORIES = 64


def scan(lines: Iterable[str], name: str) -> list[Story]:
    """One story for each server in the log: Compose interleaves several, and `cat` joins them."""
    keys = signature_phrases().keys | MILESTONES.keys
    servers: dict[str, _Server] = {}
    for number, line in enumerate(lines):
        service = match[1] if " | " in line and (match := _COMPOSE_SERVICE.match(line)) else ""
        if (server := servers.get(service)) is None:
            server = servers.setdefault(service if len(servers) < _MOST_STORIES else "", _Server(service or name))
        server.feed(number, line, keys)
    return [story for server in servers.values() for story in server.stories.values()]


class _Server:
    def __init__(self, name: str) -> None:
        self._story = Story(name)
        self._tracebacks = Tracebacks()
        self.stories = {"0": self._story}

    def feed(self, number: int, line: str, keys: frozenset[bytes]) -> None:
        if '"POST /' in line and _ANSWERED.search(line, 0, PREFIX):
            self._story.answered()
            return
        if "NCCL INFO" not in line:
            self._story.last_line = number
        writer, raised = None, None
        if self._tracebacks.watching or "Error" in line or "xception" in line or 'File "' in line or "ray::" in line:
            writer = writer_of(line)
            outcome = self._tracebacks.feed(line, writer)
            if outcome is True:
                return
            raised = outcome or None
        found = keys.intersection(words(line))
        if found or raised:
            self._weigh(number, line, writer_of(line) if writer is None else writer, found, raised)

    def _weigh(self, number: int, line: str, writer: str, found: frozenset[bytes], raised: Raised | None) -> None:
        trace = raised.trace if raised else None
        signature, match = self._signature(line, found, trace)
        kind = signature.kind if signature else None
        if kind == "harmless" or (trace and trace.ignored):
            return
        if kind == "start":
            self._start(line)
        elif kind == "stop":
            self._story.boot.stop_requested()
        elif kind == "answer":
            self._story.answered()
        if not raised and (reached := milestone_among(line, found)):
            self._story.reached(reached, writer)
        if raised and kind in (None, "suspect", "stall"):
            if _is_quiet(line, raised.column, trace):
                return
            signature, match = None, None
        elif kind in (None, "start", "stop", "answer"):
            return
        clue = Clue(
            signature=signature,
            captured=match.groups() if match else (),
            line=line,
            number=number,
            writer=writer,
            address=(trace and trace.address) or address_in(line),
            raised=raised,
        )
        self._story.boot.add(clue)

    def _signature(
        self, line: str, found: frozenset[bytes], trace: Trace | None
    ) -> tuple[Signature, re.Match[str]] | tuple[None, None]:
        for signature, match in signature_phrases().find(line, found):
            if (
                not (signature.unless and signature.unless in line)
                and (not signature.frame or (trace and any(signature.frame in text for text in trace.tail)))
                and (not signature.while_serving or self._story.boot.ready)
                and (signature.any_level or not _is_quiet(line, match.start(), trace))
            ):
                return signature, match
        return None, None

    def _start(self, line: str) -> None:
        rank = match[1] if (match := _NODE_RANK.search(line)) else "0"
        if len(self.stories) < _MOST_STORIES:
            self._story = self.stories.setdefault(rank, Story(self._story.name))
        self._story.started()


def _is_quiet(line: str, column: int, trace: Trace | None) -> bool:
    """Whether the text at `column` was logged as less than an error."""
    levels = _LEVEL.findall(line, 0, min(column, PREFIX))
    if not levels or levels[-1][0] in "ECF" or "NCCL WARN" in line:
        return False
    # A launcher may log all of its child's output as information.
    return not (levels[-1] == "INFO" and trace and trace.uncaught)
