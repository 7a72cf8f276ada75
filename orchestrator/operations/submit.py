"""Starts rollouts in a detached runner, and follows them. These run on the head, for a client that may vanish."""

import os
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.config.inventory import Inventory
from orchestrator.config.secrets import read_secrets
from orchestrator.config.spec import Spec
from orchestrator.engines import ray
from orchestrator.errors import Refusal
from orchestrator.operations.background import detach, follow_events, tell_to_cancel
from orchestrator.records.events import Emit
from orchestrator.records.files import Damaged
from orchestrator.records.lock import Holder, Lock, current_holder, rollout_under_way, take_lock
from orchestrator.records.report import Report
from orchestrator.records.state import Deployment, State, load_state
from orchestrator.records.store import Record, Request, create_record, newest_first
from orchestrator.recovery.repair_script import write_repair_script


def secret_names(spec: Spec) -> list[str]:
    """What the head may need for this spec."""
    webhook = spec.inventory.webhook
    hub = ["HF_TOKEN", "HF_ENDPOINT"] if spec.recipe.extra_models or not spec.recipe.model_is_path else []
    return [*spec.secret_names, *hub, *([webhook] if webhook and "://" not in webhook else [])]


def completed_secrets(spec: Spec, given: Mapping[str, str]) -> dict[str, str]:
    """The client's values, else the head's own."""
    return read_secrets(name for name in secret_names(spec) if name not in given) | dict(given)


def start_up(spec: Spec, secrets: dict[str, str], request: Request) -> int:
    secrets = completed_secrets(spec, secrets)
    if spec.recipe.ray:
        # Ranks that are adopted keep the token they were started with, and their logs must still be redacted.
        with suppress(Refusal):
            secrets = {
                ray.TOKEN: Record(load_state().of(spec.name).current or 0).secrets().get(ray.TOKEN, "")
            } | secrets
        secrets[ray.TOKEN] = secrets.get(ray.TOKEN) or os.urandom(32).hex()
    with take_lock(request.user, f"rolling out {spec.name}") as lock:
        return _start(lock, request, spec, secrets, f"rolling out {spec.name}")


def start_check(name: str | None, request: Request) -> int:
    with take_lock(request.user, "starting a check", pre_empt=False) as lock:
        state = load_state()
        name = choose_deployment(state, name)
        record = Record(state.of(name).current or 0)
        request = request.model_copy(
            update={"replays": record.number, "adopt_only": True, "alongside": state.of(name).alongside}
        )
        return _start(lock, request, record.spec(), record.secrets(), f"checking {name}")


def rollback_target(number: int | None) -> tuple[int, Spec]:
    """By default, the newest rollout that passed and is not what runs now."""
    if number is not None:
        if (verdict := Record(number).report().verdict) != "ready":
            message = f"Rollout {number} did not pass: its verdict was {verdict}."
            raise Refusal(message, "`orchestrate history` shows those that did.", code="never_passed")
        return number, Record(number).spec()
    from orchestrator.planning.ranks import fingerprint

    state, serving = load_state(), set()
    for deployment in map(state.of, state.wanted):
        if deployment.displaced:
            return rollback_target(deployment.displaced[0])
        with suppress(Refusal):
            serving |= (
                {fingerprint(Record(deployment.current or 0).spec())} if deployment.verdict != "failed" else set()
            )
    if len(state.wanted) > 1:
        raise Refusal(
            "Several deployments run.", "Give a rollout's number from `orchestrate history`.", code="ambiguous"
        )
    for record in newest_first():
        with suppress(Damaged):
            if record.report().verdict == "ready" and fingerprint(record.spec()) not in serving:
                return record.number, record.spec()
    raise Refusal("No earlier rollout passed.", "`orchestrate history` lists them all.", code="no_such_record")


def start_rollback(number: int, inventory: Inventory, secrets: dict[str, str], request: Request) -> int:
    old = Record(number)
    spec = old.spec().model_copy(update={"inventory": inventory})
    with take_lock(request.user, f"rolling {spec.name} back") as lock:
        state = load_state()
        beside = [name for name in state.wanted if name != spec.name and state.of(name).alongside]
        request = request.model_copy(
            update={"replays": number, "alongside": _ran_alongside(old, state.of(spec.name)), "spares": tuple(beside)}
        )
        secrets = old.secrets() | completed_secrets(spec, secrets)
        return _start(lock, request, spec, secrets, f"rolling {spec.name} back to rollout {number}")


def _ran_alongside(record: Record, deployment: Deployment) -> bool:
    """A record that only probed ranks may not say, so the one that launched them is asked."""
    try:
        while (request := record.request()).adopt_only and request.replays and not request.alongside:
            record = Record(request.replays)
    except Refusal:
        return deployment.alongside
    return request.alongside


def _start(lock: Lock, request: Request, spec: Spec, secrets: Mapping[str, str], doing: str) -> int:
    if load_state().repair_every:
        write_repair_script()
    record = create_record(request, spec, secrets)
    words = ["orchestrator.rollout", "run", str(record.number)]
    detach(words, record.folder, lock, Holder(user=request.user, doing=doing, number=record.number))
    return record.number


def choose_deployment(state: State, name: str | None) -> str:
    if name in state.wanted or (name is None and len(state.wanted) == 1):
        return name or state.wanted[0]
    if name is None and state.wanted:
        raise Refusal(f"Several deployments run: {', '.join(state.wanted)}.", "Name one.", code="ambiguous")
    raise Refusal(
        f"{name or 'No deployment'} is {'not ' if name else ''}up.",
        "`orchestrate up RECIPE` starts one.",
        code="not_running",
    )


def follow(number: int, emit: Emit) -> Report:
    """Replays the rollout's events, passes on new ones until it ends, and gives its report."""
    record = Record(number)
    follow_events(record.events_file, lambda: rollout_under_way() == number, emit)
    return record.report()


def cancel() -> int | None:
    """Gives the rollout that was told to stop."""
    return tell_to_cancel(current_holder())
