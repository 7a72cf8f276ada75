"""Reads a log once, and keeps only the lines that could explain a failure."""

import re
from collections.abc import Iterable

from orchestrator.diagnosis.catalogue import Signature, signature_phrases
from orchestrator.diagnosis.milestones import MILESTONES, milestone_among
from orchestrator.diagnosis.phrases import words
from orchestrator.diagnosis.story import Clue, Story
from orchestrator.diagnosis.tracebacks import PREFIX, Trace, Tracebacks, address_in, writer_of

_COMPOSE_SERVICE = re.compile(r"([A-Za-z][\w.-]{0,80}) +\| ")
_NODE_RANK = re.compile(r"node_rank'?[=:] ?(\d+)")
_LEVEL = re.compile(
    r"\b(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\b|Warning:|^warning:"
    r"|\b[IWEF](?=\d{3,4} \d\d:)"  # PyTorch
    r"|(?<=\d )[DIWE](?= )"  # llama.cpp and Ray's core
)
_ANSWERED = re.compile(r'"POST /(?:v1/(?:chat/)?completions|v1/responses|v1/messages|v1/embeddings|generate) \S+" 200')
_PYTHON = re.compile(r"/(python3\.\d+)/")
_MOST_STORIES = 64


def scan(lines: Iterable[str], name: str) -> list[Story]:
    """One story for each server in the log: Compose interleaves several, and `cat` joins them."""
    servers: dict[str, _Server] = {}
    for number, line in enumerate(lines):
        service = match[1] if " | " in line and (match := _COMPOSE_SERVICE.match(line)) else ""
        if service not in servers:
            service = service if len(servers) < _MOST_STORIES else ""
            servers[service] = servers.get(service) or _Server(service or name)
        servers[service].feed(number, line)
    return [story for server in servers.values() for story in server.stories.values()]


class _Server:
    def __init__(self, name: str) -> None:
        self._keys = signature_phrases().keys | MILESTONES.keys
        self._tracebacks = Tracebacks()
        self._story = Story(name)
        self.stories = {"0": self._story}

    def feed(self, number: int, line: str) -> None:
        if '"POST /' in line and _ANSWERED.search(line, 0, PREFIX):
            self._story.answered()
            return
        if "NCCL INFO" not in line and "[c10d]" not in line:  # These two chatter on through a hang.
            self._story.last_line = number
        outcome = self._tracebacks.feed(line)
        if outcome is True:
            return
        if outcome and (python := _PYTHON.search("".join(outcome.tail))):
            self._story.python = python[1]
        found = self._keys.intersection(words(line))
        if found or outcome:
            self._weigh(number, line, found, outcome or None)

    def _weigh(self, number: int, line: str, found: frozenset[bytes], trace: Trace | None) -> None:
        signature, captured = self._signature(line, found, trace)
        kind = signature.kind if signature else None
        if kind == "harmless" or (trace and trace.ignored):
            return
        if kind == "start":
            self._start(line)
        if not trace and (reached := milestone_among(line, found)):
            self._story.reached(reached, writer_of(line))
        if kind == "stop":
            self._story.boot.stop_requested()
        elif kind == "answer":
            self._story.answered()
        elif trace and kind in (None, "detail", "suspect", "stall", "warning"):
            if not _is_quiet(line, trace.column or 0, trace):
                self._story.boot.add(_clue(None, (), number, line, trace))
        elif signature and kind != "start":
            self._story.boot.add(_clue(signature, captured, number, line, trace))

    def _signature(
        self, line: str, found: frozenset[bytes], trace: Trace | None
    ) -> tuple[Signature | None, tuple[str, ...]]:
        for signature, match in signature_phrases().find(line, found):
            if (
                not (signature.unless and signature.unless in line)
                and (not signature.frame or (trace and any(signature.frame in text for text in trace.tail)))
                and (not signature.while_serving or self._story.boot.ready)
                and (signature.any_level or not _is_quiet(line, match.start(), trace))
            ):
                return signature, match.groups()
        return None, ()

    def _start(self, line: str) -> None:
        rank = match[1] if (match := _NODE_RANK.search(line)) else "0"
        if rank in self.stories or len(self.stories) < _MOST_STORIES:
            self._story = self.stories.setdefault(rank, Story(self._story.name))
        self._story.started()


def _clue(signature: Signature | None, captured: tuple[str, ...], number: int, line: str, trace: Trace | None) -> Clue:
    address = (trace and trace.address) or address_in(line)
    in_worker = bool(address or (trace and trace.in_model) or re.search(r"\(\w*Worker", line[:PREFIX]))
    return Clue(signature, captured, line, number, writer_of(line), address, in_worker, trace)


def _is_quiet(line: str, column: int, trace: Trace | None) -> bool:
    """Whether the text at `column` was logged as less than an error."""
    levels = _LEVEL.findall(line, 0, min(column, PREFIX))
    if not levels or levels[-1][0] in "ECF" or "NCCL WARN" in line:
        return False
    # A launcher may log all of its child's output as information.
    return not (levels[-1] == "INFO" and trace and trace.uncaught)
