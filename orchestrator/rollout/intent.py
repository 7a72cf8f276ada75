"""How a rollout changes the stored intent. No I/O."""

from collections.abc import Mapping, Sequence

from orchestrator.nodes.facts import Facts, Instance
from orchestrator.records.report import Verdict
from orchestrator.records.state import State
from orchestrator.records.store import Job
from orchestrator.rollout.plan import Plan


def begun(
    state: State,
    job: Job,
    number: int,
    plan: Plan,
    superseded: Sequence[Instance],
    facts: Mapping[str, Facts],
    now: float,
) -> State:
    """Written before anything stops, so that whoever comes after a killed runner knows what to bring back."""
    name, before = plan.deployment, state.of(plan.deployment)
    replaced = {old.deployment for old in superseded}
    was_serving = {old.deployment for old in superseded if old.running}
    displaced = list(before.displaced if before.wanted else ())
    for other in sorted(replaced):
        earlier = state.of(other)
        displaced += earlier.fallback if other in was_serving else earlier.displaced
    attempts = max(state.of(other).attempts for other in (name, *replaced))
    return state.stopped(replaced - {name}).changed(
        name,
        wanted=True,
        current=number,
        verdict=None,
        # An unattended launch or a restore is itself the way back.
        displaced=tuple(dict.fromkeys(displaced)) if job.trigger in ("up", "rollback") else (),
        ranks={rank.name: rank.node for rank in plan.ranks},
        in_docker=plan.ranks[0].runtime == "docker",
        boot_ids={rank.node: facts[rank.node].boot_id for rank in plan.ranks},
        alongside=job.alongside,
        refreshed=None if job.trigger == "up" else before.refreshed,
        attempts=attempts + 1 if job.unattended else 0,
        last_attempt=now,
        parked="",
        kept_for_debugging=False,
        waiting="",
        stall=None,
    )


def concluded(state: State, name: str, number: int, verdict: Verdict, now: float) -> State:
    state = state.changed(name, current=number, verdict=verdict, last_attempt=now)
    return state.changed(name, last_good=number, displaced=()) if verdict == "ready" else state
