"""What a rollout would find in its way on all the nodes, and the plan that follows. No I/O."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from orchestrator.config.rules import key_problems
from orchestrator.config.spec import Spec
from orchestrator.findings import Finding
from orchestrator.nodes import sudo
from orchestrator.nodes.facts import Facts, Instance
from orchestrator.planning.layout import Slot, lay_out
from orchestrator.planning.plan import Plan
from orchestrator.planning.ranks import plan_ranks, rendezvous_port
from orchestrator.stale import stops
from orchestrator.stale.decide import Clearance, Needs, decide
from orchestrator.text import gib


@dataclass(frozen=True)
class Assessment:
    plan: Plan
    superseded: tuple[Instance, ...]
    clearances: Mapping[str, Clearance]


def assess(
    spec: Spec, facts: Mapping[str, Facts], number: int, *, alongside: bool = False, spares: Set[str] = frozenset()
) -> Assessment:
    instances = [instance for node in facts.values() for instance in node.instances]
    others = [instance for instance in instances if instance.deployment != spec.name]
    slots = lay_out(spec, facts, {name: _gpus_of_others(spec, node) for name, node in facts.items()})
    needs = {node.name: _needs(spec, slots, node.name, alongside) for node in spec.nodes}
    in_the_way = {
        other.deployment
        for other in others
        if (need := needs.get(other.node)) and (need.gpus & set(other.gpus) or need.ports & set(other.ports))
    }
    replaced = {spec.name} | (set() if alongside else in_the_way - spares)
    superseded = tuple(instance for instance in instances if instance.deployment in replaced)
    clearances = {
        name: decide(facts[name], need, spec.inventory, [old for old in superseded if old.node == name])
        for name, need in needs.items()
    }
    taken = {port for found in clearances.values() for port in found.staying_ports}
    taken |= {port for other in others if other.deployment not in replaced for port in other.ports}
    ranks = plan_ranks(spec, slots, facts, taken, number)
    # A recorded recipe is replayed with today's key, so no file's check has seen the two together.
    findings = [
        Finding(code=problem.code, severity="error", message=problem.message, fix=problem.fix)
        for problem in key_problems(spec.recipe, spec.inventory)
    ]
    for name, found in clearances.items():
        findings += [*found.findings, *_privileges(spec, facts[name], found)]
        findings += _room(spec, [slot for slot in slots if slot.node == name], facts[name], found)
        theirs = {c.name for c in facts[name].containers or ()} - {i.handle for i in facts[name].instances}
        findings += [_name_in_use(name, rank.handle) for rank in ranks if rank.node == name and rank.handle in theirs]
    planned = [
        *(stops.describe_ours(old, spec.name) for old in superseded),
        *(stops.describe(facts[name], stale) for name, found in clearances.items() for stale in found.stale),
    ]
    plan = Plan(
        deployment=spec.name,
        endpoint=spec.endpoint,
        ranks=ranks,
        loader=spec.loader,
        mods=tuple(mod.name for mod in spec.mods),
        before=spec.recipe.before,
        after=spec.recipe.after,
        stops=tuple(planned),
        findings=tuple(findings),
    )
    return Assessment(plan, superseded, clearances)


def _gpus_of_others(spec: Spec, facts: Facts) -> set[int]:
    """GPUs to take last, so that a second model finds a free one and a relaunch finds its own again."""
    own = {gpu for instance in facts.instances if instance.deployment == spec.name for gpu in instance.gpus}
    held = {holder.gpu_uuid for holder in facts.holders or ()}
    used = {gpu.index for gpu in facts.gpus or () if gpu.uuid in held}
    return (used | {gpu for instance in facts.instances for gpu in instance.gpus}) - own


def _needs(spec: Spec, slots: Sequence[Slot], node: str, alongside: bool) -> Needs:
    first = node == slots[0].node
    listens = first or (spec.recipe.server.workers_listen and not spec.recipe.prefill)
    meeting = rendezvous_port(spec) if first else None
    return Needs(
        gpus=frozenset(gpu for slot in slots if slot.node == node for gpu in slot.gpus),
        ports=frozenset([spec.recipe.port] if listens else []),
        preferred_ports=frozenset([meeting] if meeting else []),
        alongside=alongside,
    )


def _privileges(spec: Spec, facts: Facts, found: Clearance) -> Iterator[Finding]:
    for stale in found.stale:
        if denied := [argv for argv in stops.root_commands(facts, stale.workload) if not sudo.allowed(facts, argv)]:
            message = f"Stopping {stale.workload.name} on {facts.node} needs sudo without a password."
            if stale.workload.unit:
                fix = f"{sudo.how_to_allow(facts, denied)}\nOr stop it yourself."
            else:
                # Pids are reused, so a rule that named one would later allow killing something else.
                pids = " ".join(str(process.pid) for process in stale.workload.processes)
                fix = f"On {facts.node}, run `sudo kill {pids}` once, then try again."
            yield Finding(code="sudo_required", severity="error", node=facts.node, message=message, fix=fix)
    if spec.inventory.evict.page_cache and facts.user and not sudo.allowed(facts, sudo.DROP_CACHES):
        message = (
            f"The page cache on {facts.node} cannot be dropped without a password; the driver may find less memory."
        )
        fix = sudo.how_to_allow(facts, [sudo.DROP_CACHES])
        yield Finding(code="cache_drop_denied", severity="warning", node=facts.node, message=message, fix=fix)


def _room(spec: Spec, slots: Sequence[Slot], facts: Facts, found: Clearance) -> Iterator[Finding]:
    gpus = {gpu.index: gpu for gpu in facts.gpus or ()}
    for slot in slots if gpus else ():
        for index in slot.gpus:
            if index not in gpus:
                message = f"{spec.name} needs GPU {index} on {facts.node}, which has {len(gpus)}."
                fix = "Lower the parallel sizes, or change the recipe's `nodes` or `gpus`."
                yield Finding(code="too_few_gpus", severity="error", node=facts.node, message=message, fix=fix)
                return
            total, staying = (
                gpus[index].memory_total or facts.memory.get("MemTotal"),
                found.staying_memory.get(index, 0),
            )
            if total and (need := memory_needed(spec, slot.memory_fraction, total)) > total - staying:
                message = (
                    f"{slot.name} asks for {gib(need)} of {gib(total)}, and what stays there holds {gib(staying)}."
                )
                fix = f"Lower {spec.recipe.server.memory.flag}, or stop what stays."
                yield Finding(code="memory_wont_fit", severity="error", node=facts.node, message=message, fix=fix)


def memory_needed(spec: Spec, fraction: float | None, total: int) -> int:
    """What must be free for certain."""
    return int(fraction * total) if fraction and spec.recipe.server.memory.of_total else 0


def _name_in_use(node: str, container: str) -> Finding:
    message = f"{node} has a container named {container} that another user or state folder made."
    fix = "Remove or rename it, or rename the recipe."
    return Finding(code="name_in_use", severity="error", node=node, message=message, fix=fix)
