"""What should serve, under which names, and who may ask: all read from the head's state."""

import hmac
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.config.inventory import Destination, Gateway
from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.gateway.control import being_drained
from orchestrator.records.lock import current_holder, lender
from orchestrator.records.report import SERVING
from orchestrator.records.state import Deployment, State, load_state
from orchestrator.records.store import Record, readable
from orchestrator.records.team import Team, load_team

DEFAULT = "default"


@dataclass(frozen=True)
class Place:
    """Where an engine listens, as its own node sees it."""

    node: str
    host: str
    port: int
    ssh: Destination | None
    """None on the head."""
    boot_id: str
    """After a reboot, whatever has that port is not what was probed."""


@dataclass(frozen=True)
class Route:
    name: str
    deployment: Deployment
    place: Place | None = None
    """None unless clients may reach it."""
    why_not: str = ""
    given_up: bool = False
    is_drained: bool = False
    served: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    task: str = "chat"
    key: str = field(default="", repr=False)
    """The engine's own, which lags behind a rotation."""
    asked_for: int = 0
    """The rollout in which a person last asked for it."""
    displaced: tuple["Route", ...] = ()
    """What it is taking over from, until it has passed."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.served, self.name, *self.aliases)))

    def stands_in_for(self, other: "Route") -> bool:
        """As the model that replaces it, or as the one that is restored in its place."""
        ours, theirs = ({route.name for route in (one, *one.displaced)} for one in (self, other))
        return self.name == other.name or (self.task == other.task and bool(ours & theirs))


@dataclass(frozen=True)
class Table:
    routes: Sequence[Route] = ()
    """The newest first, and those that run alongside last."""
    gateway: Gateway | None = None
    listen: str = ""
    key: str | None = field(default=None, repr=False)
    """Empty if none is asked for. None if one may be, and it is not known."""
    autostart: bool = False
    problem: str = ""

    def admits(self, keys: Sequence[bytes]) -> bool:
        if self.key is None:
            return False
        return not self.key or any(hmac.compare_digest(key, self.key.encode(errors="replace")) for key in keys)

    @property
    def default(self) -> Route | None:
        return next((route for route in self.routes if route.task == "chat" and not route.deployment.alongside), None)

    def find(self, name: str | None, learned: Mapping[str, Sequence[str]]) -> Route | None:
        """`learned` has the names that each deployment's engine has listed."""
        if name is None:
            return self.default or next(iter(self.routes), None)
        if name == DEFAULT and self.default:
            return self.default
        inheriting = [route for route in self.routes if not route.place]
        matches = (
            *(route for route in self.routes if name == route.name),
            *(route for route in self.routes if name in (*route.names, *learned.get(route.name, ()))),
            *(
                route
                for route in inheriting
                for old in route.displaced
                if name in (*old.names, *learned.get(old.name, ()))
            ),
        )
        return next(iter(matches), None)

    def is_attended(self) -> bool:
        """Whether anything will bring back what does not serve."""
        # Twice, since a rollout that downloads may take its lock back in between.
        return self.autostart or bool(current_holder() or lender() or current_holder())


def read_table() -> Table:
    try:
        # In this order: a rollout changes the state before it ends its drain.
        drained, team, state = being_drained(), load_team(), load_state()
        settings = team.agreement.settings
        routes = [_route(name, state, team, name in drained) for name in state.wanted]
        return Table(
            routes=sorted(routes, key=lambda route: (route.deployment.alongside, -route.asked_for)),
            gateway=team.gateway,
            listen=str(settings.get("listen")),
            key=(team.key or None) if settings.get("api_key") or not settings else "",
            autostart=state.repair_every is not None,
        )
    except OrchestrateError as error:
        return Table(problem=error.message)


def _route(name: str, state: State, team: Team, is_drained: bool) -> Route:
    deployment = state.of(name)
    try:
        record = readable(deployment.current or 0)
        spec, secrets = record.spec(), Record(deployment.current or 0).secrets()
    except Refusal as error:
        return Route(name, deployment, why_not=f"{name} cannot be reached: {error.message}", given_up=True)
    node, head = spec.nodes[0], spec.inventory.head
    booted = deployment.boot_ids.get(node.name, "")
    ssh = None if node == head else spec.inventory.destination(node)
    # Once its ranks are gone, something else may listen there, and would be taken for it.
    later = (other for other in state.wanted if (state.of(other).current or 0) > (deployment.current or 0))
    takers = [other for other in later if f"{node.name} port {spec.engine_port}" in state.of(other).claims]
    takers += ["the gateway"] if not ssh and team.gateway and team.gateway.port == spec.engine_port else []
    reasons = {
        f"{name} is {deployment.parked}": deployment.parked,
        f"{name} is still loading": deployment.verdict is None,
        f"{name} failed its last launch or check": deployment.verdict not in SERVING,
        f"{name} is being replaced": is_drained,
        f"{name} has lost its port to {' and '.join(takers)}": takers,
        f"{name} has not come back since {node.name} rebooted": not ssh and booted not in ("", _boot_id()),
    }
    why_not = next((reason.rstrip(".") + "." for reason, holds in reasons.items() if holds), "")
    inventory = spec.engine_inventory
    displaced = []
    for number in deployment.displaced:
        with suppress(Refusal):
            old = Record(number).spec()
            displaced.append(Route(old.name, Deployment(), served=old.recipe.served_names, aliases=old.recipe.aliases))
    return Route(
        name,
        deployment,
        place=None if why_not else Place(node.name, inventory.server_host(), spec.engine_port, ssh, booted),
        why_not=why_not,
        given_up=bool(deployment.parked or deployment.kept_for_debugging),
        is_drained=is_drained,
        served=spec.recipe.served_names,
        aliases=spec.recipe.aliases,
        task=spec.recipe.ready.task or deployment.task,
        key=inventory.key_in(secrets) or "",
        asked_for=_asked_for(record),
        displaced=tuple(displaced),
    )


def _asked_for(record: Record) -> int:
    """A repair or a check must not make a deployment the newest."""
    with suppress(Refusal):
        while not (request := record.request()).is_a_new_intent and request.replays:
            record = Record(request.replays)
    return record.number


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
