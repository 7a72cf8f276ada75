"""The one small file of intent: what should run, and what passed last. Only the lock's holder writes it."""

from collections.abc import Callable, Iterable
from typing import Concatenate, Literal, ParamSpec, Self

from pydantic import ConfigDict

from orchestrator.config.spec import Pins
from orchestrator.disk import state_dir
from orchestrator.model import Value
from orchestrator.records.files import load, save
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
    attempts: int = 0
    """Unattended launches since it last ran well for a while."""
    last_attempt: float = 0
    parked: str = ""
    """Why nothing unattended will touch it."""
    kept_for_debugging: bool = False
    waiting: str = ""
    """What a repair is waiting for."""
    stall: Stall | None = None

    @property
    def fallback(self) -> tuple[int, ...]:
        """What an unattended launch may replay in its place."""
        return self.displaced or (() if self.last_good is None else (self.last_good,))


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
        return {n for d in self.deployments.values() for n in (d.current, d.last_good, *d.displaced) if n is not None}

    def changed(self, name: str, **changes: object) -> Self:
        deployments = self.deployments | {name: self.of(name).model_copy(update=changes)}
        return self.model_copy(update={"deployments": deployments})

    def stopped(self, names: Iterable[str]) -> Self:
        state = self
        for name in names:
            state = state.changed(name, wanted=False, displaced=(), parked="", waiting="", stall=None)
        return state


def load_state() -> State:
    return load(state_dir() / "state.json", State) or State()


def update_state(
    lock: Lock, change: Callable[Concatenate[State, Details], State], *args: Details.args, **kwargs: Details.kwargs
) -> None:
    """The only way that the state is written. It takes the lock to prove that the caller holds it."""
    save(state_dir() / "state.json", change(load_state(), *args, **kwargs))
