"""The calls that cross from a command to the head, and their results.

Each function here is only a signature, which says how its arguments and result travel as JSON. The work is done on the
head by the function of the same name in the module that `on_the_head` names. So the laptop loads none of that code.
A call that changes something takes an `emit`, which hears if it has to wait for an older version's work.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable
from datetime import datetime
from functools import wraps
from importlib import import_module
from typing import Any, Literal, ParamSpec, Self, TypeVar

from pydantic import Field

from orchestrator.bench.workload import Workload
from orchestrator.config.inventory import Inventory
from orchestrator.config.recipe import Recipe
from orchestrator.config.spec import Cure, Listening, Pins, Spec
from orchestrator.findings import Finding
from orchestrator.fixes import Fix, Spell
from orchestrator.model import Value
from orchestrator.planning.plan import Plan
from orchestrator.planning.together import Share
from orchestrator.records.bench import Bench
from orchestrator.records.downs import TakenDown
from orchestrator.records.events import Emit, Event
from orchestrator.records.lock import Holder
from orchestrator.records.report import Report, Summary, Verdict
from orchestrator.records.store import Request
from orchestrator.reports.diff import Diff
from orchestrator.results import Readiness, Recent, Traffic

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def on_the_head(module: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Gives a signature its body: the function of that name in `orchestrator/head/MODULE.py`."""

    def declare(signature: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(signature)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
            return import_module("orchestrator.head.calls").answer(module, signature.__name__, args, kwargs)

        call.module = module  # type: ignore[attr-defined]
        return call

    return declare


# Starting and stopping


@on_the_head("rollouts")
def start_up(spec: Spec, secrets: dict[str, str], request: Request, emit: Emit) -> int:
    """Starts a rollout, and gives its number."""


@on_the_head("rollouts")
def rollback_target(number: int | None, deployment: str | None = None) -> tuple[int, Spec]:
    """The rollout to go back to: by default, the newest that passed and is not what runs now."""


@on_the_head("rollouts")
def recorded_spec(name: str) -> tuple[Spec, bool] | None:
    """What a deployment runs or last ran well with, and whether that was alongside. None if the head knows none."""


@on_the_head("rollouts")
def start_rollback(number: int, inventory: Inventory, secrets: dict[str, str], request: Request, emit: Emit) -> int:
    """Starts a rollout that replays that one, and gives its number."""


@on_the_head("rollouts")
def start_check(name: str | None, request: Request, emit: Emit) -> int:
    """Starts probing a deployment's running ranks, and gives the record's number."""


@on_the_head("rollouts")
def copies_to_check(name: str | None) -> list[str]:
    """A name for each copy of that deployment, or of all, that is awake."""


@on_the_head("rollouts")
def follow(number: int, emit: Emit) -> Report:
    """Replays a rollout's events, passes on new ones until it ends, and gives its report."""


@on_the_head("rollouts")
def follow_to_a_question(number: int, emit: Emit) -> Event | None:
    """Passes on a rollout's events until it asks something, or ends. It gives the question."""


@on_the_head("rollouts")
def answer(number: int, *, accept: bool) -> None:
    """Says whether a rollout that is `not_ready` may serve."""


@on_the_head("rollouts")
def rollout_under_way() -> int | None:
    """Its number. A person's comes before a repair."""


@on_the_head("rollouts")
def cancel() -> int | None:
    """Tells the rollout under way to stop, and gives its number."""


@on_the_head("rollouts")
def refuse_if_busy() -> None:
    """Refuses while another person's command is at work."""


@on_the_head("rollouts")
def ends_with_the_login() -> Finding | None:
    """A warning, if the head would kill a rollout when this login ends."""


@on_the_head("down")
def down(
    inventory: Inventory, name: str | None, *, everything: bool, take_over: bool, user: str, emit: Emit
) -> tuple[list[str], list[Finding]]:
    """Stops deployments. It gives their names, and an error for each node where a rank may be left."""


# Looking ahead


@on_the_head("preview")
def plan(spec: Spec, secrets: dict[str, str], request: Request) -> Plan:
    """What `up` would stop, copy and run."""


@on_the_head("preview")
def shares() -> list[Share]:
    """What the deployments that should run take of each GPU."""


@on_the_head("preview")
def doctor(spec: Spec, secrets: dict[str, str], request: Request, emit: Emit) -> list[Finding]:
    """Runs a rollout's checks on what is already there."""


@on_the_head("preview")
def check_nodes(inventory: Inventory, emit: Emit) -> list[Finding]:
    """Runs the checks that hold for any recipe."""


# Pulling


class PullOrder(Value):
    spec: Spec
    secrets: dict[str, str]
    user: str
    refresh: bool


class Pulled(Pins):
    format: Literal[1] = 1
    verdict: Literal["done", "refused", "failed", "cancelled"]
    findings: tuple[Finding, ...] = ()
    pinned: tuple[str, ...] = ()
    """The lines that hold a recipe to this image and these weights."""


@on_the_head("pull")
def start_pull(order: PullOrder, emit: Emit) -> int:
    """Starts staging a recipe's image and weights, and gives the pull's number."""


@on_the_head("pull")
def follow_pull(number: int, emit: Emit) -> Pulled:
    """Passes on a pull's events until it ends. It raises what the pull failed with."""


@on_the_head("pull")
def pull_under_way() -> int | None:
    """Its number."""


@on_the_head("pull")
def cancel_pull() -> int | None:
    """Tells the pull under way to stop, and gives its number."""


# What runs

DeploymentState = Literal["running", "rolling_out", "broken", "parked", "down", "unknown", "asleep"]


class RankStatus(Value):
    name: str
    node: str
    state: Literal["running", "frozen", "exited", "missing", "unknown"]
    exit_code: int | None = None


class DeploymentStatus(Value):
    name: str
    state: DeploymentState
    """`running`: every rank runs, and the server answers or computes. `verdict` is what the probes last said."""
    rollout: int | None
    verdict: Verdict | None
    last_good: int | None
    endpoint: str = ""
    detail: str = ""
    advice: Fix | None = Field(default=None, exclude_if=lambda advice: advice is None)
    """`detail` as data, where it suggests a command."""
    ranks: tuple[RankStatus, ...]
    serves: bool = False
    """Whether the gateway lets requests in."""
    direct: bool = False
    """An earlier release started it, and clients reach it without the gateway until its next `up`."""
    trial: bool = False
    accepted: bool = False
    """It is `not_ready`, and its owner wants it so."""
    load: Traffic = Traffic()
    held: int | None = None
    """Requests that wait for it in the gateway. None where none is needed."""
    cures: tuple[Cure, ...] = ()
    """Those that it runs with, beyond what its recipe says."""
    findings: tuple[Finding, ...] = ()
    """Warnings of other model servers on its GPUs or ports."""
    copies: tuple["DeploymentStatus", ...] = ()
    """A row for each, where there are several. The other fields then sum them up, or are those of one that serves."""

    def spelled(self, spell: Spell) -> Self:
        detail = self.advice.spelled(spell) if self.advice else self.detail
        return super().spelled(spell).model_copy(update={"detail": detail, "advice": None})


class NodeStatus(Value):
    name: str
    reachable: bool
    problem: str = ""
    memory_available: int | None = None
    memory_total: int | None = None
    other_heads: dict[str, str] = {}
    """The deployments here that another head manages, each with that head's host name if it is known."""


class Status(Value):
    format: Literal[1] = 1
    deployments: tuple[DeploymentStatus, ...]
    nodes: tuple[NodeStatus, ...]
    in_progress: Holder | None
    autostart: bool
    gateway: str | None = None
    """`serving`, or why it does not. None where none is needed."""
    last_hour: Recent | None = None
    """The gateway's requests. None if their log cannot be read."""


class Endpoint(Value):
    deployment: str
    node: str
    listen: str
    port: int
    model: str
    task: str
    context: int | None
    load_seconds: float | None
    key_variable: str | None
    key_file: str | None
    """On the head, if it holds the key that clients need."""
    probed: Readiness | None
    others: tuple[str, ...]
    """The other deployments that should run."""
    aliases: tuple[str, ...] = ()
    hold: float = 0
    """How long the gateway may keep a request waiting."""
    effort: str = ""
    """The level that Claude Code must ask for, where its own is refused and no repair changes it."""


@on_the_head("status")
def status(inventory: Inventory, measure_seconds: float = 0.3) -> Status:
    """What runs. The tokens of a server at work are counted for `measure_seconds`."""


@on_the_head("endpoints")
def endpoint(name: str | None, key: str | None = None) -> Endpoint:
    """What a client needs to reach a deployment: by default, the newest that was not started alongside another.

    It refuses if `key` is not the name of one.
    """


@on_the_head("logs")
def requests(name: str | None, *, seconds: float | None, lines: int | None, follow: bool, emit: Emit) -> None:
    """Passes on the requests of the last `seconds`. Each event's text is a JSON list of `Line`s."""


@on_the_head("logs")
def logs(inventory: Inventory, name: str | None, *, lines: int | None, follow: bool, emit: Emit) -> None:
    """Passes on the running ranks' logs, or else those that the newest rollout saved."""


@on_the_head("bench")
def bench(name: str | None, workload: Workload, request: Request, emit: Emit) -> Bench:
    """Measures one copy of a deployment, and records the result."""


@on_the_head("bench")
def copies_to_measure(name: str | None) -> list[str]:
    """A name for each copy of a deployment that serves, or else for its first."""


@on_the_head("bench")
def cancel_bench() -> str | None:
    """Ends the measurement under way, and gives its deployment."""


# Looking back


@on_the_head("history")
def history(deployment: str | None, limit: int) -> tuple[list[Summary], list[Finding]]:
    """The newest rollouts, and a warning for each record that cannot be read."""


@on_the_head("history")
def downs(deployment: str | None) -> list[TakenDown]:
    """Who took deployments down, newest first."""


@on_the_head("history")
def report(number: int | None) -> tuple[Report, list[Finding]]:
    """A report, by default the newest that has ended, and a warning for each newer record that cannot be read."""


@on_the_head("history")
def diff(first: int, second: int) -> Diff:
    """How two rollouts differ."""


@on_the_head("history")
def rollout_of(name: str) -> int:
    """The number of the rollout that describes a deployment, or its first copy."""


@on_the_head("history")
def rival_of(name: str) -> str | None:
    """For a trial, the copy to compare it with: one of its own recipe, or else of the default model."""


@on_the_head("history")
def benches(number: int) -> list[Bench]:
    """The newest measurement of each earlier launch, then the record's own or its ranks'. Empty without that one."""


@on_the_head("history")
def deployments(*, only_wanted: bool) -> list[str]:
    """The names of those that should run, or else all that may be typed for those that the head knows."""


@on_the_head("history")
def where_it_serves(number: int) -> tuple[Listening, str | None]:
    """Where a rollout's engine listens, and the file on the head that holds its key, if there is one."""


@on_the_head("logs")
def recorded_logs(number: int, lines: int | None, emit: Emit) -> None:
    """Passes on the logs that a rollout saved: its own ranks', and the end of those that it stopped."""


@on_the_head("bundle")
def bundle(inventory: Inventory, number: int, users: list[str], hosts: list[str]) -> dict[str, str]:
    """The anonymous files of a bug report, by name. `users` and `hosts` are names that only the laptop knows."""


# The team


@on_the_head("team")
def is_new_key(key: str) -> bool:
    """Whether the head has never had this API key."""


@on_the_head("team")
def inventory_in_force(own: Inventory, is_edited: bool, request: Request) -> Inventory | None:
    """The team's inventory, with the user's own edits on top. None if the head has no team."""


@on_the_head("team")
def join(request: Request, emit: Emit) -> None:
    """Notes that the user's file matches the team's, so that whatever differs later is an edit."""


class KeyStatus(Value):
    name: str
    added: datetime | None
    by: str | None
    requests: int
    prompt_tokens: int
    completion_tokens: int
    last_used: datetime | None


@on_the_head("keys")
def list_keys() -> list[KeyStatus]:
    """The inventory's key and the named ones, with their use."""


@on_the_head("keys")
def add_key(name: str, inventory: Inventory, user: str, emit: Emit) -> str:
    """Makes a named key, and gives it. That is the only time that anybody sees it."""


@on_the_head("keys")
def remove_key(name: str) -> None:
    """Removes a named key."""


# Autostart, and removing things


class RootChange(Value):
    """What to do as root on one node."""

    node: str
    files: dict[str, tuple[int, str]] = {}
    remove: tuple[str, ...] = ()
    commands: tuple[tuple[str, ...], ...] = ()


@on_the_head("autostart")
def plan_autostart(inventory: Inventory, every: float) -> tuple[list[RootChange], str]:
    """What root must do to turn autostart on, the head's part first, and any warning that goes with it."""


@on_the_head("autostart")
def prepare_autostart(user: str, emit: Emit) -> None:
    """Makes the head ready for its timer to change, or refuses because a person is at work."""


@on_the_head("autostart")
def record_autostart(every: float | None, user: str, emit: Emit) -> None:
    """Notes that the timer has been turned on, with this pause, or off."""


@on_the_head("autostart")
def stop_gateway() -> None:
    """Stops the gateway at once, with whatever is in flight, and gives up its own port."""


class Stored(Value):
    """Something that takes a node's disk."""

    node: str
    kind: Literal["weights", "image", "cache"]
    name: str
    size: int
    last_used: datetime | None
    needed_by: tuple[str, ...]
    paths: tuple[str, ...]
    tags: tuple[str, ...]
    """All of an image's. They go with it."""
    files: tuple[str, ...] = ()
    """All that would go of a model."""
    kept: tuple[str, ...] = ()
    """What else lies in a model's folder, and would stay."""
    stamp: str = ""
    """Changes when one of `files` is added, removed or written."""


class Storage(Value):
    items: list[Stored]
    """By node, the largest first."""
    free: dict[str, int]
    """By node, on the disk of the Hugging Face cache."""
    removed: list[Stored] = []
    findings: list[Finding] = []


@on_the_head("clean")
def list_storage(inventory: Inventory, forget: list[str]) -> Storage:
    """What takes the nodes' disks, as it would be once the deployments in `forget` were forgotten."""


@on_the_head("clean")
def remove_stored(
    inventory: Inventory,
    wanted: list[tuple[str | None, str]],
    *,
    forget: list[str],
    shown: list[Stored],
    user: str,
    emit: Emit,
) -> Storage:
    """Removes things that nothing needs.

    Each of `wanted` is a node, or None for all, and a name. `shown` is the listing that the user chose from, if any.
    """


# Writing recipes


class Described(Value):
    """A model, as far as `new` must know it."""

    source: str
    size: int
    gguf: str = ""
    """The first file, if the weights are GGUF."""
    config: dict[str, Any] = {}
    template: str = ""
    own_code: bool = False
    embeds: bool = False


class Machine(Value):
    gpus: int
    memory: int
    """Of its smallest GPU."""
    unified: bool


class Sighting(Value):
    """A server that somebody started by hand."""

    node: str
    name: str
    is_named: bool
    """It is the one that was asked for, and not a possible peer."""
    command: list[str]
    """Empty where only Ray runs."""
    on_ray: bool
    details: dict[str, Any]
    """What `nodes/scripts/launched.py` read."""


@on_the_head("describe")
def describe(recipe: Recipe, inventory: Inventory, secrets: dict[str, str]) -> tuple[Described | None, list[Machine]]:
    """A recipe's model, or None for a path that no node has, and the nodes whose memory could be read."""


@on_the_head("running")
def sightings(inventory: Inventory, name: str) -> list[Sighting]:
    """The servers of that name, and all that run on other nodes, in the inventory's order."""
