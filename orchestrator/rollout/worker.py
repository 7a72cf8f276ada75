"""The process that carries out a recorded request while holding the lock, and restores what a failure displaced."""

from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.config.inventory import Inventory
from orchestrator.disk import state_dir
from orchestrator.errors import OrchestrateError
from orchestrator.nodes.cluster import Cluster
from orchestrator.records.events import Emit
from orchestrator.records.lock import Holder, Lock
from orchestrator.records.report import Report, Restore, Trigger
from orchestrator.records.state import load_state
from orchestrator.records.store import Record, Request, create_record, prune
from orchestrator.rollout.aftercare import notify
from orchestrator.rollout.control import Control, listen_for_signals
from orchestrator.rollout.phases import Rollout
from orchestrator.rollout.reporting import save_report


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


def carry_out(record: Record, lock: Lock, control: Control, also: Emit | None = None) -> Report:
    with Cluster(record.spec().inventory, state_dir()) as cluster:
        rollout = Rollout(record, cluster, lock, control, also)
        report, request, spec = rollout.run(), rollout.request, rollout.spec
    deployment = load_state().of(spec.name)
    restoring = report.verdict == "failed" and rollout.owns_ranks and request.restore_on_failure
    sources = deployment.displaced if restoring and request.trigger != "restore" else ()
    report = report.model_copy(update={"next_step": "" if sources else _next_step(report, rollout)})
    _publish(rollout, report)
    if not sources:
        return report
    doing = f"restoring what the failed rollout of {spec.name} displaced"
    lock.sign(Holder(user=request.user, doing=doing, number=record.number, automatic=True))
    restores = []
    for source in sources:
        if control.requested:
            break
        rollout.journal.note(f"restoring rollout {source}, the last good one")
        try:
            again = replay(source, "restore", spec.name, spec.inventory, f"rollout {record.number} failed")
            result = carry_out(again, lock, control, rollout.journal.emit)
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


def _publish(rollout: Rollout, report: Report) -> None:
    record, spec = rollout.record, rollout.spec
    try:
        save_report(record, report)
    except OrchestrateError as error:
        rollout.journal.note(error.message)
    unattended = report.trigger in ("boot", "repair", "restore") and report.verdict not in ("refused", "interrupted")
    if unattended or report.verdict == "failed":
        event = "failed" if report.verdict == "failed" else "relaunched"
        text = f"{spec.name}: {report.verdict}. {report.summary}"
        if problem := notify(spec.inventory, record.secrets(), event, spec.name, text, record.number):
            rollout.journal.note(f"the webhook was not told: {problem}")


def main(number: int, lock_descriptor: int) -> None:
    control, record = Control(), Record(number)
    listen_for_signals(control)
    with Lock(lock_descriptor) as lock:
        carry_out(record, lock, control)
        with suppress(OrchestrateError):
            prune(load_state().needed_records)
