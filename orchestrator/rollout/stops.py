"""How each stale thing is stopped, and how its owner gets it back. No I/O."""

import re
import shlex

from orchestrator.nodes import runtimes, sudo
from orchestrator.nodes.facts import Facts, Instance
from orchestrator.rollout.plan import Stop
from orchestrator.rollout.survey import Stale
from orchestrator.rollout.workloads import ProcessTable, Workload
from orchestrator.text import REDACTED

Steps = list[list[object]]
_GRACE_SECONDS = 10
_SECRET_FLAG = re.compile(r"(--[\w-]*(?:key|token|password)s?)(?:=| +)(?:'[^']*'|\S+)")


def describe_ours(instance: Instance, by: str) -> Stop:
    reason = f"replaced by {by}" if instance.running else "had already exited"
    name = f"{instance.deployment} ({instance.rank}, rollout {instance.rollout})"
    restart = f"orchestrate up {instance.deployment}" if instance.deployment != by else "orchestrate rollback"
    return Stop(node=instance.node, kind="deployment", name=name, reason=reason, restart=restart)


def describe(facts: Facts, stale: Stale) -> Stop:
    workload, unit, container = stale.workload, stale.workload.unit, stale.workload.container
    common = {"node": facts.node, "reason": stale.reason, "confirm": not stale.listed}
    if unit:
        start = [*(["systemctl", "--user"] if unit.of_user else ["sudo", "systemctl"]), "start", unit.name]
        name = f"{unit.name} (container {container.name})" if container else unit.name
        return Stop(kind="unit", name=name, restart="" if unit.transient else shlex.join(start), **common)
    if container:
        restart = "" if container.removed_on_stop else shlex.join(["docker", "start", container.name])
        return Stop(kind="container", name=container.name, restart=restart, **common)
    argv = workload.processes[0].argv
    # A retitled worker's words are no command, and a real command line may hold somebody's key.
    restart = "" if "::" in argv[0] else _SECRET_FLAG.sub(_hide, shlex.join(argv))
    return Stop(kind="process", name=workload.name, restart=restart, **common)


def _hide(match: re.Match[str]) -> str:
    return match[0] if match[1].endswith("tokens") else f"{match[1]} {REDACTED}"


def _in_container(facts: Facts, workload: Workload) -> str | None:
    container = ProcessTable(facts).container_of(workload.processes[0])
    return container.id if container else None


def root_commands(facts: Facts, workload: Workload) -> list[tuple[str, ...]]:
    """What stopping it would run through sudo."""
    if workload.unit:
        return [] if workload.unit.of_user else [sudo.stop_unit(workload.unit.name)]
    if workload.container or _in_container(facts, workload) or all(p.uid == facts.uid for p in workload.processes):
        return []
    return [("/usr/bin/kill", f"-{name}", str(p.pid)) for p in workload.processes for name in ("TERM", "KILL")]


def steps_for(facts: Facts, workload: Workload) -> Steps:
    """The owner goes first, or it would bring the server back. Nothing is removed or disabled."""
    steps: Steps = []
    if unit := workload.unit:
        stop = ["systemctl", "--user", "stop", unit.name]
        steps.append(["run", stop if unit.of_user else sudo.as_root(facts, sudo.stop_unit(unit.name))])
    if workload.container:
        steps.append(["run", ["docker", "stop", "-t", str(_GRACE_SECONDS), workload.container.id]])
    if steps:
        return steps
    kill = sudo.as_root(facts, ["/usr/bin/kill"]) if root_commands(facts, workload) else []
    if inside := _in_container(facts, workload):
        kill = ["docker", "exec", "--user", "0", inside, "sh", "-c", 'kill "$@"', "kill"]
    targets = [[p.pid, p.started, p.inner_pid if inside else p.pid] for p in workload.processes]
    return [["end", targets, kill, _GRACE_SECONDS]]


def steps_for_ours(facts: Facts, instance: Instance) -> Steps:
    folder = runtimes.rank_folder(facts.state, instance.node, instance.deployment, instance.rank)
    return runtimes.stop_steps(instance.runtime, instance.handle, folder)
