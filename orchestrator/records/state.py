"""The one small file of intent: what should run, and what passed last. Only the lock's holder writes it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, Literal, ParamSpec, Self

from pydantic import ConfigDict

from orchestrator.config.spec import Pins
from orchestrator.disk import state_dir, write_atomically
from orchestrator.model import Value
from orchestrator.records.files import Damaged, load, save
from orchestrator.records.lock import Lock
from orchestrator.records.report import Verdict

Details = ParamSpec("Details")


class Refreshed(Value):
    """What `pull --refresh` fetched, for the next `up` to take."""

    image: str | None
    model: str
    revision: str | None
    pins: Pins


class Stall(Value):
    """Generation has been failing since then, with the server's counters at `activity`."""

    activity: str
    since: float
    boot_id: str


class _Open(Value):
    """Keeps the keys of a newer install. The first release drops them, so what must last goes in a file of its own."""

    model_config = ConfigDict(extra="allow")


class Deployment(_Open):
    wanted: bool = False
    current: int | None = None
    """The rollout that describes its ranks."""
    verdict: Verdict | None = None
    """That rollout's; None while it has not concluded."""
    last_good: int | None = None
    serving: int | None = None
    """A rollout since the last good one that was left serving although it did not pass."""
    displaced: tuple[int, ...] = ()
    """The good rollouts that were stopped for it, until it passes."""
    ranks: dict[str, str] = {}
    """Each rank's node."""
    claims: tuple[str, ...] = ()
    """Its GPUs and ports, as `NODE gpu 0` and `NODE port 8000`. They stay its own while its ranks are gone."""
    in_docker: bool = True
    boot_ids: dict[str, str] = {}
    alongside: bool = False
    refreshed: Refreshed | None = None
    load_seconds: float | None = None
    task: str = "chat"
    """What the probes last found it to do. A recipe need not say, and the report is written after the verdict."""
    attempts: int = 0
    """Unattended launches since it last ran well for a while."""
    last_attempt: float = 0
    parked: str = ""
    """Why nothing unattended will touch it."""
    kept_for_debugging: bool = False
    waiting: str = ""
    """What a repair is waiting for."""
    stall: Stall | None = None
    questioned: float = 0
    """When an unattended look last asked the known questions."""
    nonsense: str = ""
    """The code of what they drew then, if it was no answer."""
    had_metrics: bool = False
    """An unattended look has read its ranks' counters."""

    @property
    def way_back(self) -> int | None:
        """Its own rollout that a restore replays."""
        return self.last_good or self.serving

    @property
    def fallback(self) -> tuple[int, ...]:
        """What is restored if it fails."""
        return self.displaced or (() if self.way_back is None else (self.way_back,))

    @property
    def comeback(self) -> tuple[int, ...]:
        """What an unattended launch replays first: what was serving, or a first launch that was cut short."""
        if self.serving:
            return (self.serving,)
        return self.fallback or (
            (self.current,) if self.current and self.verdict in (None, "not_ready", "inconclusive") else ()
        )


class State(_Open):
    format: Literal[1] = 1
    deployments: dict[str, Deployment] = {}
    repair_every: float | None = None
    """The seconds between looks, while autostart is on."""

    def of(self, name: str) -> Deployment:
        return self.deployments.get(name, Deployment())

    @property
    def wanted(self) -> list[str]:
        return [name for name, deployment in self.deployments.items() if deployment.wanted]

    @property
    def needed_records(self) -> set[int]:
        return {n for d in self.deployments.values() for n in (d.current, d.last_good, d.serving, *d.displaced) if n}

    def changed(self, name: str, **changes: object) -> Self:
        deployments = self.deployments | {name: self.of(name).model_copy(update=changes)}
        return self.model_copy(update={"deployments": deployments})

    def stopped(self, names: Iterable[str]) -> Self:
        state = self
        for name in names:
            state = state.changed(name, wanted=False, displaced=(), parked="", waiting="", stall=None, nonsense="")
        return state


def _files() -> tuple[Path, Path]:
    return state_dir() / "state.json", state_dir() / "state.copy.json"


def load_state() -> State:
    """A damaged file gives way to its copy. With neither, ranks are still known by their labels, so `down` works."""
    for file in _files():
        try:
            if state := load(file, State):
                return state
        except Damaged as error:
            if error.code == "newer_format":
                raise
    return State()


def update_state(
    lock: Lock, change: Callable[Concatenate[State, Details], State], *args: Details.args, **kwargs: Details.kwargs
) -> None:
    """The only way that the state is written. It takes the lock to prove that the caller holds it."""
    assert lock.held
    state, (file, copy) = change(load_state(), *args, **kwargs), _files()
    save(file, state)
    # If there is no room for a new copy, the old one must not undo an order to stay down.
    copy.unlink(missing_ok=True)
    with suppress(OSError):
        write_atomically(copy, file.read_bytes())
