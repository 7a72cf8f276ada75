"""What happened to one server, start by start: which errors it outlived, and which it did not."""

from dataclasses import dataclass, field

from orchestrator.diagnosis.catalogue import Kind, Signature
from orchestrator.diagnosis.milestones import Milestone
from orchestrator.diagnosis.tracebacks import Raised

_MOST_CLUES = 48


@dataclass
class Clue:
    signature: Signature | None
    """None for an exception that no signature knows."""
    captured: tuple[str, ...]
    line: str
    number: int
    writer: str
    address: str
    raised: Raised | None
    fatal: bool = False
    """Its process died of it, or it came after a death was announced."""
    repeats: int = 1
    surfaced_as: str = ""
    """The last exception of the chain that it began."""

    @property
    def kind(self) -> Kind:
        return self.signature.kind if self.signature else "exception"

    @property
    def in_worker(self) -> bool:
        return bool(self.address or (self.raised and self.raised.trace.in_model)) or "Worker" in self.line[:200]


@dataclass
class Boot:
    """One start of a server."""

    retry: int = 0
    """How many starts have failed since the server was last well."""
    announced: bool = False
    ready: bool = False
    stopping: bool = False
    dead: bool = False
    milestone: Milestone | None = None
    clues: dict[object, Clue] = field(default_factory=dict)
    """The first of each sort, in the log's order."""
    warnings: dict[str, Clue] = field(default_factory=dict)
    stall: Clue | None = None
    _chain: Clue | None = None

    def add(self, clue: Clue) -> None:
        kind, trace = clue.kind, clue.raised.trace if clue.raised else None
        if kind == "warning" and clue.signature:
            self.warnings.setdefault(clue.signature.code, clue)
        elif kind in ("stall", "suspect"):
            if not (self.ready or self.dead or self.stopping):
                self.stall = clue
        elif (self.stopping and kind != "cause") or (trace and trace.in_request and kind != "aftermath"):
            return
        else:
            self.dead = self.dead or kind in ("symptom", "aftermath") or bool(trace and trace.uncaught)
            self.dead = self.dead or (kind == "cause" and self.ready)
            clue.fatal = self.dead
            self._keep(clue)

    def _keep(self, clue: Clue) -> None:
        if clue.raised and not clue.raised.trace.chained:
            self._chain = clue
        elif clue.raised and self._chain and self._chain.writer == clue.writer and not clue.signature:
            self._chain.surfaced_as = clue.line[clue.raised.column :][:300]
        sort = (clue.signature, clue.fatal, clue.in_worker, clue.address, "" if clue.fatal else clue.writer)
        if sort in self.clues:
            self.clues[sort].repeats += 1
            return
        self.clues[sort] = clue
        if len(self.clues) > _MOST_CLUES:
            del self.clues[next((key for key, old in self.clues.items() if not old.fatal), sort)]

    def stop_requested(self) -> None:
        """What a server prints as it is torn down explains nothing, unless it was dying already."""
        self.stopping = self.stopping or not self.dead

    def outlive(self, writer: str) -> None:
        """One process made progress: it has survived its own exceptions, and nobody is waiting for it."""
        self.stall = None
        self.clues = {
            sort: clue
            for sort, clue in self.clues.items()
            if clue.kind != "wait" and (clue.fatal or clue.kind == "cause" or clue.writer != writer)
        }

    def recover(self) -> None:
        self.ready, self.dead, self.stall = True, False, None
        self.clues.clear()

    @property
    def failed(self) -> bool:
        """Whether the log alone proves it. A server that was ready outlives most exceptions."""
        if self.dead:
            return True
        waits = [clue for clue in self.clues.values() if clue.kind == "wait"]
        return any(clue.repeats > 1 for clue in waits) if self.ready else bool(self.clues)


@dataclass
class Story:
    name: str
    boot: Boot = field(default_factory=Boot)
    first_failure: Boot | None = None
    """The start that began the present run of failures, if it is not the latest."""
    survived: Boot | None = None
    """A failed start after which the server came up again."""
    last_line: int = -1

    def started(self) -> None:
        old = self.boot
        if old.announced or old.ready or old.dead:
            if old.failed and not self.first_failure:
                self.first_failure = old
            was_well = (old.ready or old.stopping) and not old.failed
            self.boot = Boot(retry=0 if was_well and not self.first_failure else old.retry + 1)
        self.boot.announced = True

    def reached(self, milestone: Milestone, writer: str) -> None:
        boot = self.boot
        if milestone.stage == "serving":
            self._came_up()
        elif not boot.ready and not milestone.detail.startswith("waiting"):
            boot.milestone = milestone
            boot.outlive(writer)

    def answered(self) -> None:
        # A dying server still logs 200 for each stream that it opens.
        if not self.boot.dead:
            self._came_up()

    def _came_up(self) -> None:
        if self.boot.ready and self.boot.dead:  # It was started again, and did not say so.
            self.started()
        self.survived, self.first_failure = self.first_failure or self.survived, None
        self.boot.retry = 0
        self.boot.recover()
