"""Names work that is in a rollout's way and may not be stopped, with the inventory's line for it. No I/O."""

import glob
import json
import re
from collections.abc import Sequence

from orchestrator.findings import Finding
from orchestrator.nodes.facts import GpuHolder, Listener, Process
from orchestrator.stale.owners import ProcessTable
from orchestrator.stale.programs import is_incidental, is_nameless, program
from orchestrator.text import gib


def _describe(table: ProcessTable, process: Process) -> tuple[str, str]:
    """What to call a process, and the inventory's words for it."""
    job = next((p for p in (process, *table.ancestors(process)) if not is_nameless(p.argv)), process)
    job = process if is_incidental(job.argv) or job.cgroup != process.cgroup else job
    name = f"{program(job.argv)} (pid {job.pid})"
    if container := table.container_of(process):
        return f"{name} in the container {container.name}", _entry("containers", container.name)
    if unit := table.unit_of(process):
        name += f" under {unit.name}"
        # Stopping only the process would have the unit start it again.
        if all(is_incidental(member.argv) for member in set(table.in_unit(unit)) - set(table.tree(job.pid))):
            return name, _entry("units", unit.name)
    return name, _entry("processes", program(job.argv))


def _entry(key: str, name: str) -> str:
    plain = re.fullmatch(r"\w[\w.@-]*", name)
    return f"{{{key}: [{name if plain else json.dumps(glob.escape(name), ensure_ascii=False)}]}}"


def gpu_in_use(table: ProcessTable, holder: GpuHolder) -> Finding:
    process = table.by_pid.get(holder.pid) or Process(holder.pid, 0, 0, 0, (holder.name,))
    name, entry = _describe(table, process)
    size = "an unknown amount" if holder.memory is None else gib(holder.memory)
    return Finding(
        code="gpu_in_use",
        severity="error",
        node=table.facts.node,
        message=f"{name} holds {size} of the GPU on {table.facts.node}, and is not something that may be stopped.",
        fix=f"Stop it, or pass --alongside. In the inventory, `evict: {entry}` stops it and `keep: {entry}` leaves it.",
    )


def port_in_use(table: ProcessTable, listener: Listener, owners: Sequence[Process]) -> Finding:
    name, fix = "another user's process", "Stop it, or change the recipe's `port`."
    if owners:
        name, entry = _describe(table, next((p for p in reversed(owners) if not is_incidental(p.argv)), owners[-1]))
        fix += f" In the inventory, `evict: {entry}` stops it."
    message = f"Port {listener.port} on {table.facts.node} is held by {name}."
    return Finding(code="port_in_use", severity="error", node=table.facts.node, message=message, fix=fix)
