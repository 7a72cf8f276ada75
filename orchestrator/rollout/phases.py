"""One rollout, from facts to report. `up`, `rollback`, `check`, boot and repair are all this."""

import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from orchestrator import staging
from orchestrator.diagnosis import load_time_advice
from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.findings import Finding, errors_in
from orchestrator.nodes.cluster import Cluster
from orchestrator.nodes.facts import Facts
from orchestrator.records.events import Emit
from orchestrator.records.journal import Journal
from orchestrator.records.report import Report
from orchestrator.records.state import change_deployment, load_state, save_state
from orchestrator.records.store import Record
from orchestrator.rollout import aftercare, intent
from orchestrator.rollout.evict import evict
from orchestrator.rollout.launch import launch
from orchestrator.rollout.prepare import Prepared, look_around, prepare
from orchestrator.rollout.reporting import build_report
from orchestrator.rollout.teardown import tear_down
from orchestrator.rollout.verify import Outcome, verify
from orchestrator.rollout.watch import Watch
from orchestrator.text import Redactor

_LINES_OF_AN_OLD_LOG = 2000


class Interrupted(BaseException):
    """Raised by a signal while nothing has changed yet."""


class Control:
    """How signals reach a rollout. Once it changes the nodes, it stops only between steps."""

    def __init__(self) -> None:
        self.halt = threading.Event()
        self.interruptible = False
        self.requested = False
        self.cancelled = False
        """The ranks are to be stopped too. Otherwise they are left for the next run to adopt."""

    def request_stop(self, *, cancel: bool) -> None:
        self.requested, self.cancelled = True, self.cancelled or cancel
        self.halt.set()
        if self.interruptible:
            self.interruptible = False
            raise Interrupted


class Rollout:
    def __init__(self, record: Record, cluster: Cluster, control: Control, also: Emit | None = None) -> None:
        self.record, self.request, self.spec = record, record.request(), record.spec()
        self._cluster, self._control, self._secrets = cluster, control, record.secrets()
        self._redact = Redactor(self._secrets.values())
        self.journal = Journal(record.events_file, self._redact, also)
        self._prepared: Prepared | None = None
        self._after: dict[str, Facts] = {}
        self._evicting = self._launched = False
        self._was_wanted = False
        self.owns_ranks = False
        """The ranks are this rollout's to keep or stop: it launched them, or took them over from a killed runner."""

    def run(self) -> Report:
        if not self._control.requested:
            self._control.halt.clear()
        try:
            outcome = self._attempt()
        except Interrupted:
            outcome = Outcome("cancelled")
        except Exception as error:  # noqa: BLE001 - even a bug must end in a report, and in a restore.
            outcome = Outcome("failed" if self._evicting else "refused", [self._explain(error)])
        self._control.interruptible = False
        if self._control.requested and outcome.verdict in ("failed", "cancelled"):
            outcome = Outcome("cancelled" if self._control.cancelled or not self.owns_ranks else "interrupted")
        findings = [*outcome.findings, *(self._prepared.findings if self._prepared else ())]
        if outcome.verdict == "failed":
            self.journal.note(f"failed: {findings[0].message}")
        if self._prepared and outcome.verdict not in ("refused", "interrupted"):
            findings += self._conclude(self._prepared, outcome)
        timeline = self.journal.timeline()
        findings += load_time_advice(timeline, self.spec.recipe.engine, self.spec.recipe.args)
        findings = [finding.redacted(self._redact) for finding in findings]
        report = build_report(self.record, outcome, findings, self._prepared, self._after, self._evicting)
        measured = {"phases": timeline, "seconds": self.journal.seconds, "restarted": self._launched}
        return report.model_copy(update=measured)

    def _explain(self, error: Exception) -> Finding:
        if isinstance(error, OrchestrateError):
            return Finding.from_error(error)
        with suppress(OSError):
            (self.record.folder / "traceback.txt").write_text(self._redact(traceback.format_exc()))
        fix = f"This is a fault in orchestrate. Please report it with {self.record.folder}/traceback.txt from the head."
        return Finding(code="internal_error", severity="error", message=f"{type(error).__name__}: {error}", fix=fix)

    def _attempt(self) -> Outcome:
        control, journal, state = self._control, self.journal, load_state()
        before = state.of(self.spec.name)
        self._was_wanted, control.interruptible = before.wanted, True
        if control.requested:
            raise Interrupted
        journal.phase("prepare")
        context = look_around(self.spec, self._cluster, self._secrets, state, journal.emit)
        self._prepared = prepared = prepare(context, self.request, state, self.record.number)
        context, plan = prepared.context, prepared.assessment.plan
        if self.request.adopt_only and not prepared.unchanged:
            self._prepared = None
            fix = "`orchestrate status` shows its ranks, and `orchestrate up` starts it."
            raise Refusal(f"{self.spec.name} is not running on all its ranks.", fix, code="not_running")
        self.record.save("spec", context.spec)
        self.record.save("plan", plan)
        if errors_in(prepared.findings):
            return Outcome("refused")
        control.interruptible = False

        if prepared.unchanged:
            self.owns_ranks = before.verdict is None
            if self.request.trigger != "check":
                save_state(intent.adopted(state, self.spec.name))
            journal.note("the running ranks match; restarting nothing")
        else:
            self._replace_ranks(prepared)
        if control.requested:
            return Outcome("cancelled")
        journal.phase("watch", before.load_seconds if self._launched else None)
        tail = None if self.owns_ranks else _LINES_OF_AN_OLD_LOG
        with Watch(context, plan.ranks, journal, self.record.logs, control.halt, tail=tail) as watch:
            return verify(context, plan.ranks, watch, journal, control.halt)

    def _replace_ranks(self, prepared: Prepared) -> None:
        context, assessment, number = prepared.context, prepared.assessment, self.record.number
        plan = assessment.plan
        save_state(
            intent.begun(load_state(), self.request, number, plan, assessment.superseded, context.facts, time.time())
        )
        self._evicting = self.owns_ranks = True
        self.journal.phase("evict")
        for stop in plan.stops:
            self.journal.note(f"stopping {stop.name}: {stop.reason}", stop.node)
        self._after = evict(context, assessment, self.record, self._control.halt)
        if not self._control.requested:
            self.journal.phase("launch")
            self._launched = True
            launch(context, plan.ranks)

    def _conclude(self, prepared: Prepared, outcome: Outcome) -> Sequence[Finding]:
        """Keeps or stops the ranks, and records what is now meant to run."""
        name, verdict, context = self.spec.name, outcome.verdict, prepared.context
        of_no_use = verdict in ("failed", "cancelled")
        if not self.owns_ranks and (of_no_use or (self.request.trigger == "check" and verdict != "ready")):
            # It only looked, so the ranks stay and an earlier rollout still describes them.
            if verdict != "cancelled":
                with suppress(OrchestrateError):
                    change_deployment(name, verdict=verdict)
            return ()
        findings: list[Finding] = []
        try:
            if verdict == "failed" and not self.request.restore_on_failure:
                change_deployment(name, kept_for_debugging=True)
            elif of_no_use:
                self.journal.phase("clean up")
                findings += tear_down(self._cluster, [node.name for node in self.spec.nodes], name)
            state = intent.concluded(load_state(), name, self.record.number, verdict, time.time())
            unwanted = (
                verdict == "failed" and self.request.trigger in ("up", "rollback") and self.request.restore_on_failure
            )
            if verdict == "cancelled" or (unwanted and not self._was_wanted and not state.of(name).displaced):
                state = state.stopped([name])
            if not of_no_use and self._launched:
                loaded = next(phase.seconds for phase in self.journal.timeline() if phase.name == "watch")
                state = state.changed(name, load_seconds=loaded)
            save_state(state)
            if verdict == "ready" and self.owns_ranks:
                findings += aftercare.run_after_scripts(context, prepared.assessment.plan.ranks[0])
            if verdict == "ready":
                staging.protect_images(context, context.spec.pins)
        except OrchestrateError as error:
            findings.append(Finding.from_error(error).model_copy(update={"severity": "warning"}))
        return findings if of_no_use else [*findings, *aftercare.exposure(self.spec)]
