"""One unattended look at everything that should run. A systemd timer starts it, so nothing stays resident between."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator import readiness
from orchestrator.config.spec import Spec
from orchestrator.diagnosis import diagnose
from orchestrator.disk import state_dir
from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.findings import Finding, errors_in
from orchestrator.nodes.cluster import Cluster
from orchestrator.nodes.facts import Facts
from orchestrator.planning.layout import served_name
from orchestrator.planning.ranks import LOOPBACK
from orchestrator.records.lock import Holder, Lock, current_holder
from orchestrator.records.report import Report, Trigger
from orchestrator.records.state import Deployment, load_state, update_state
from orchestrator.records.store import Record, Request, create_record, newest_first, readable
from orchestrator.recovery import triage
from orchestrator.recovery.observe import rank_statuses
from orchestrator.rollout import intent
from orchestrator.rollout.aftercare import notify
from orchestrator.rollout.control import Control, listen_for_signals
from orchestrator.rollout.ownership import Seen, instances_in, look_at
from orchestrator.rollout.reporting import save_report
from orchestrator.rollout.teardown import tear_down
from orchestrator.rollout.verify import server_url
from orchestrator.rollout.worker import finish, replay
from orchestrator.text import authority, printable

_PULSE_SECONDS = 30


def look_after(name: str, control: Control) -> None:
    """Looks without the lock, so that people are never kept waiting by a look, and takes it only to act."""
    state = load_state()
    deployment, every = state.of(name), state.repair_every or 30
    record = readable(deployment.current or 0)
    spec, secrets = record.spec(), record.secrets()
    decision = triage.decide(deployment, _look(name, deployment, spec, secrets), spec.recipe.hang_after, every)
    if not decision.action and deployment == deployment.model_copy(update=decision.changes):
        return
    if not (lock := Lock.try_take()):
        return
    with lock:
        if load_state().of(name) != deployment:
            return
        listen_for_signals(control)
        _sign(lock, name, None)
        update_state(lock, intent.looked_at, name, decision.changes)
        if decision.action == "park":
            notify(spec.inventory, secrets, "parked", name, f"{name}: {decision.reason}", record.number)
        elif decision.action == "adopt":
            request = Request(
                trigger="repair",
                user="orchestrate",
                started=datetime.now(UTC),
                reason=decision.reason,
                replays=record.number,
                adopt_only=True,
                alongside=deployment.alongside,
            )
            _run(create_record(request, spec, secrets), lock, control)
        elif decision.action:
            _relaunch(name, deployment, record, decision, lock, control)
        if decision.action:
            print(printable(f"{name}: {decision.action}: {decision.reason}"), flush=True)


def _look(name: str, deployment: Deployment, spec: Spec, secrets: Mapping[str, str]) -> triage.Look:
    nodes, pulse = [spec.inventory.head.name, *deployment.ranks.values()], None
    with Cluster(spec.inventory, state_dir()) as cluster:
        seen = look_at(cluster, nodes)
        ranks = rank_statuses(name, deployment, seen)
        if {rank.state for rank in ranks} != {"running"}:
            # Only full facts say whether a node is still booting. One that gave no answer is not asked twice.
            answered = [node for node, facts in seen.items() if isinstance(facts, Facts)]
            seen = {**seen, **look_at(cluster, answered, brief=False)}
        elif deployment.verdict:
            key, patience = secrets.get(spec.inventory.api_key or ""), min(_PULSE_SECONDS, spec.recipe.hang_after)
            with server_url(spec, cluster) as url:
                pulse = readiness.take_pulse(url, served_name(spec), key, patience)
            if spec.recipe.prefill and not pulse.generated:
                pulse = pulse.model_copy(update={"activity": _activity_behind_router(spec, cluster, seen, key)})
    return triage.Look(ranks, seen, pulse, time.time(), time.monotonic(), name)


def _activity_behind_router(spec: Spec, cluster: Cluster, seen: Seen, key: str | None) -> str | None:
    """The router has no counters. A healthy server's are left out: every health check and failed request moves them."""
    hosts = {node.name: node.interconnect for node in spec.nodes if len(spec.nodes) > 1}
    found = []
    for server in sorted(instances_in(seen), key=lambda instance: instance.rank):
        if server.deployment == spec.name and server.rank != "router":
            with cluster[server.node].reach(hosts.get(server.node) or LOOPBACK, server.ports[0]) as address:
                found.append(readiness.activity_if_unwell(f"http://{authority(*address)}", key))
    return None if None in found else "".join(filter(None, found)) or None


def _sign(lock: Lock, name: str, number: int | None) -> None:
    lock.sign(Holder(user="autostart", doing=f"repairing {name}", number=number, automatic=True))


def _run(record: Record, lock: Lock, control: Control) -> Report:
    _sign(lock, record.spec().name, record.number)
    return finish(record, lock, control)


def _relaunch(
    name: str, before: Deployment, latest: Record, decision: triage.Decision, lock: Lock, control: Control
) -> None:
    spec, sources = latest.spec(), list(before.comeback)
    for source in sources:
        if control.requested:
            return
        trigger: Trigger = "boot" if decision.action == "boot" else "repair"
        record = replay(readable(source).number, trigger, latest, decision.reason, restart=decision.hung)
        if record.spec().name != name:
            with Cluster(spec.inventory, state_dir()) as cluster:
                tear_down(cluster, before.ranks.values(), name)
        report = _run(record, lock, control)
        if report.verdict == "refused":
            # It is no attempt, and is tried again at every look, so one record of each reason is enough.
            cause = report.findings[0]
            lasting = not cause.code.startswith(("link", "node_unreachable", "docker"))
            if lasting and source == before.serving:
                sources += [number for number in before.fallback if number != source]
            if _was_refused_before(report):
                record.remove()
            elif lasting:
                notify(spec.inventory, record.secrets(), "failed", name, f"{name}: {report.summary}", record.number)
            update_state(lock, intent.looked_at, name, {"waiting": f"{cause.code}: {cause.message}"})
        elif decision.action == "repair":
            _add_cause(record, report, name)


def _was_refused_before(report: Report) -> bool:
    """Whether this deployment's previous record is an unattended launch that was refused with the same code."""
    for record in newest_first():
        with suppress(Refusal):
            if record.number < report.number and (earlier := record.report()).deployment == report.deployment:
                alike = earlier.verdict == "refused" and earlier.findings[0].code == report.findings[0].code
                return alike and record.request().unattended
    return False


def _add_cause(record: Record, report: Report, name: str) -> None:
    """Puts into the report what the old ranks' logs say of their end, such as the memory guard."""
    logs = {
        path.stem.removeprefix(f"{name}."): path for path in sorted((record.logs / "stopped").glob(f"{name}.*.log"))
    }
    for cause in errors_in(diagnose(logs))[:1]:
        earlier = Finding(
            **cause.model_dump() | {"severity": "warning", "message": f"Before this repair: {cause.message}"}
        )
        position = len(errors_in(report.findings))
        findings = (*report.findings[:position], earlier, *report.findings[position:])
        save_report(record, report.model_copy(update={"findings": findings}))


def main() -> None:
    control = Control()
    for name in [] if current_holder() else load_state().wanted:
        try:
            if load_state().of(name).wanted and not control.requested:
                look_after(name, control)
        except OrchestrateError as error:
            print(printable(f"{name}: {error.message} {error.fix}"), flush=True)
