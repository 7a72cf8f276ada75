"""The process that carries out a recorded request while holding the lock, and restores what a failure displaced."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.config.inventory import Inventory
from orchestrator.config.spec import Spec
from orchestrator.disk import state_dir
from orchestrator.errors import OrchestrateError
from orchestrator.nodes.cluster import Cluster
from orchestrator.records.events import Emit
from orchestrator.records.lock import CANCEL, Holder, Lock
from orchestrator.records.report import Report, Restore, Trigger
from orchestrator.records.state import load_state
from orchestrator.records.store import Record, Request, create_record, prune
from orchestrator.rollout.aftercare import notify
from orchestrator.rollout.phases import Control, Rollout
from orchestrator.rollout.reporting import save_report


def listen_for_signals(control: Control) -> None:
    # A shutdown sends SIGTERM too, and must not be taken for the wish to stay down.
    for number in (signal.SIGTERM, signal.SIGINT, CANCEL):
        signal.signal(number, lambda received, _: control.request_stop(cancel=received == CANCEL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, CANCEL))


def replay(
    source: int, trigger: Trigger, failed: str, policy: Inventory, reason: str, *, restart: bool = False
) -> Record:
    """A record that relaunches `source`. What to keep and evict is the newest `policy`, not the one back then."""
    old, state = Record(source), load_state()
    spec = old.spec()
    inventory = spec.inventory.model_copy(update={key: getattr(policy, key) for key in ("keep", "evict", "webhook")})
    request = Request(
        trigger=trigger,
        user="orchestrate",
        started=datetime.now(UTC),
        restart=restart,
        replays=source,
        replaces=failed,
        alongside=state.of(spec.name).alongside,
        spares=tuple(name for name in state.wanted if name not in (failed, spec.name)),
        reason=reason,
    )
    return create_record(request, spec.model_copy(update={"inventory": inventory}), old.secrets())


def carry_out(record: Record, cluster: Cluster, lock: Lock, control: Control, also: Emit | None = None) -> Report:
    rollout = Rollout(record, cluster, control, also)
    report, request, spec = rollout.run(), rollout.request, rollout.spec
    deployment = load_state().of(spec.name)
    restoring = report.verdict == "failed" and rollout.owns_ranks and request.restore_on_failure
    sources = deployment.displaced if restoring and request.trigger != "restore" else ()
    report = report.model_copy(update={"next_step": "" if sources else _next_step(report, rollout)})
    _publish(record, report, spec, record.secrets(), rollout)
    if not sources:
        return report
    doing = f"restoring what the failed rollout of {spec.name} displaced"
    lock.sign(
        Holder(pid=os.getpid(), user=request.user, doing=doing, number=record.number, automatic=True, since=time.time())
    )
    restores = []
    for source in sources:
        if control.requested:
            break
        rollout.journal.note(f"restoring rollout {source}, the last good one")
        try:
            again = replay(source, "restore", spec.name, spec.inventory, f"rollout {record.number} failed")
            with Cluster(again.spec().inventory, state_dir()) as its_cluster:
                result = carry_out(again, its_cluster, lock, control, rollout.journal.emit)
        except OrchestrateError as error:
            result = record.bare_report("refused", error.message)
        outcome = result.model_dump(include={"deployment", "number", "verdict", "summary"})
        restores.append(Restore(source=source, **outcome))
    report = report.model_copy(update={"restores": tuple(restores)})
    save_report(record, report)
    return report


def _next_step(report: Report, rollout: Rollout) -> str:
    earlier = load_state().of(report.deployment).fallback
    if report.verdict == "inconclusive":
        return f"orchestrate check {report.deployment}"
    if report.verdict == "failed" and not rollout.owns_ranks:
        return f"orchestrate up {report.deployment} --restart"
    if report.verdict in ("not_ready", "failed") and earlier and not rollout.request.unattended:
        return f"orchestrate rollback {earlier[0]}"
    return ""


def _publish(record: Record, report: Report, spec: Spec, secrets: Mapping[str, str], rollout: Rollout) -> None:
    try:
        save_report(record, report)
    except OrchestrateError as error:
        rollout.journal.note(error.message)
    unattended = report.trigger in ("boot", "repair", "restore") and report.verdict not in ("refused", "interrupted")
    if unattended or report.verdict == "failed":
        event = "failed" if report.verdict == "failed" else "relaunched"
        text = f"{spec.name}: {report.verdict}. {report.summary}"
        if problem := notify(spec.inventory, secrets, event, spec.name, text, record.number):
            rollout.journal.note(f"the webhook was not told: {problem}")


def main(number: int, lock_descriptor: int) -> None:
    control, record = Control(), Record(number)
    listen_for_signals(control)
    with Lock(lock_descriptor) as lock, Cluster(record.spec().inventory, state_dir()) as cluster:
        carry_out(record, cluster, lock, control)
        with suppress(OrchestrateError):
            prune(load_state().needed_records)
