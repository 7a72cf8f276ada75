"""Every change that is made to the stored intent, by name. `update_state` applies one. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.nodes.facts import Facts
from orchestrator.planning.assess import Assessment
from orchestrator.records.report import Verdict
from orchestrator.records.state import Refreshed, State
from orchestrator.records.store import Request


def begun(
    state: State, request: Request, number: int, assessment: Assessment, facts: Mapping[str, Facts], now: float
) -> State:
    """Written before anything stops, so that whoever comes after a killed runner knows what to bring back."""
    plan = assessment.plan
    superseded = [old for old in assessment.superseded if old not in facts[old.node].foreign]
    name, before = plan.deployment, state.of(plan.deployment)
    claims = {f"{rank.node} gpu {gpu}" for rank in plan.ranks for gpu in rank.gpus}
    claims |= {f"{rank.node} port {port}" for rank in plan.ranks for port in rank.ports}
    replaced = {old.deployment for old in superseded}
    if not request.alongside:
        replaced |= {other for other in state.wanted if claims & set(state.of(other).claims)} - assessment.spares
    was_serving = {old.deployment for old in superseded if old.running}
    displaced = list(before.displaced if before.wanted else ())
    for other in sorted(replaced):
        earlier = state.of(other)
        displaced += earlier.fallback if other in was_serving else earlier.displaced
    # What served without passing is tried first, and the last good rollouts stay behind it.
    unproven = request.unattended and before.serving is not None and request.replays == before.serving
    if unproven:
        displaced = [number for number in before.fallback if number != before.serving]
    attempts = max(state.of(other).attempts for other in (name, request.replaces or name, *replaced))
    state = _handed_back(state, [request.replaces] if request.replaces and not unproven else [], name).stopped(
        replaced - {name}
    )
    return state.changed(
        name,
        wanted=True,
        current=number,
        verdict=None,
        # An unattended launch or a restore is itself the way back.
        displaced=tuple(dict.fromkeys(displaced)) if unproven or request.is_a_new_intent else (),
        ranks={rank.name: rank.node for rank in plan.ranks},
        claims=tuple(sorted(claims)),
        in_docker=plan.ranks[0].runtime == "docker",
        boot_ids={rank.node: facts[rank.node].boot_id for rank in plan.ranks},
        alongside=request.alongside,
        refreshed=None if request.trigger == "up" else before.refreshed,
        attempts=attempts + 1 if request.unattended else 0,
        last_attempt=now,
        parked="",
        kept_for_debugging=False,
        waiting="",
        stall=None,
        nonsense="",
        had_metrics=False,
    )


def adopted(state: State, name: str) -> State:
    """Its ranks are all there, so whatever had set out to replace them never did."""
    usurpers = [other for other in state.wanted if state.of(name).way_back in state.of(other).displaced]
    state = _handed_back(state, [other for other in usurpers if other != name], name)
    return state.changed(name, wanted=True, parked="", kept_for_debugging=False, waiting="", stall=None, nonsense="")


def _handed_back(state: State, failed: Sequence[str], first: str) -> State:
    """Several deployments may be owed a return. All are wanted from now, so that none is lost if this runner is."""
    owed = {number for name in failed for number in state.of(name).displaced}
    state = state.stopped(name for name in failed if name != first)
    for name, deployment in state.deployments.items():
        if deployment.way_back in owed and name != first:
            verdict, serving = ("ready", None) if deployment.last_good else ("not_ready", deployment.serving)
            state = state.changed(name, wanted=True, current=deployment.way_back, verdict=verdict, serving=serving)
    return state


def probed(state: State, name: str, verdict: Verdict) -> State:
    """The ranks were only looked at, so an earlier rollout still describes them."""
    return state.changed(name, verdict=verdict)


class Ending(NamedTuple):
    number: int
    verdict: Verdict
    was_wanted: bool
    """Before this rollout."""
    load_seconds: float | None
    now: float
    task: str | None


def concluded(state: State, name: str, request: Request, ending: Ending) -> State:
    number, verdict, was_wanted, load_seconds, now, task = ending
    state = state.changed(name, current=number, verdict=verdict, last_attempt=now, task=task or state.of(name).task)
    if load_seconds is not None:
        state = state.changed(name, load_seconds=load_seconds)
    if verdict == "ready":
        return state.changed(name, last_good=number, serving=None, displaced=())
    if verdict in ("not_ready", "inconclusive"):
        return state.changed(name, serving=number)
    if state.of(name).displaced or state.of(name).last_good:
        state = state.changed(name, serving=None)
    if verdict == "failed" and not request.restore_on_failure:
        return state.changed(name, kept_for_debugging=True)
    nothing_to_return_to = request.is_a_new_intent and not was_wanted and not state.of(name).displaced
    return state.stopped([name]) if verdict == "cancelled" or (verdict == "failed" and nothing_to_return_to) else state


def taken_down(state: State, names: Sequence[str]) -> State:
    return state.stopped(names)


def forgotten(state: State, names: Sequence[str]) -> State:
    kept = {name: deployment for name, deployment in state.deployments.items() if name not in names}
    return state.model_copy(update={"deployments": kept})


def looked_at(state: State, name: str, changes: Mapping[str, object]) -> State:
    """What an unattended look has counted, or is waiting for."""
    return state.changed(name, **changes)


def refreshed(state: State, name: str, fresh: Refreshed) -> State:
    return state.changed(name, refreshed=fresh)


def autostart_set(state: State, every: float | None) -> State:
    return state.model_copy(update={"repair_every": every})
