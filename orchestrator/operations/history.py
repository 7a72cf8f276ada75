"""Reading the records, on the head."""

from orchestrator.errors import Refusal
from orchestrator.findings import Finding
from orchestrator.records.files import Damaged
from orchestrator.records.lock import rollout_under_way
from orchestrator.records.report import Report
from orchestrator.records.store import Record, newest_first
from orchestrator.reports.diff import Diff, diff_rollouts


def history(deployment: str | None, limit: int) -> tuple[list[Report], list[Finding]]:
    """The newest reports without their bulk, and a warning for each record that cannot be read."""
    reports: list[Report] = []
    damaged, running = [], rollout_under_way()
    for record in newest_first():
        if len(reports) == limit:
            break
        try:
            found = record.report()
        except Damaged as error:
            damaged.append(Finding.from_error(error).model_copy(update={"severity": "warning"}))
            continue
        unfinished = found.verdict == "interrupted" and running is not None and record.number >= running
        if deployment in (None, found.deployment) and not unfinished:
            readiness = found.readiness and found.readiness.model_copy(update={"probes": (), "findings": ()})
            bulk = {"ranks": (), "phases": (), "nodes": (), "stopped": (), "findings": found.findings[:1]}
            reports.append(found.model_copy(update={**bulk, "readiness": readiness}))
    return reports, damaged


def report(number: int | None) -> Report:
    """By default the newest that has ended. A restore is passed over, since the failure's report tells of both."""
    running = rollout_under_way()
    if number is not None:
        found = Record(number).report()
        if number == running and found.verdict == "interrupted":
            raise Refusal(f"Rollout {number} is still under way.", "`orchestrate attach` follows it.", code="busy")
        return found
    for record in newest_first():
        found = record.report()
        if found.trigger != "restore" and not (record.number == running and found.verdict == "interrupted"):
            return found
    raise Refusal("No rollout has ended yet.", "`orchestrate up RECIPE` makes one.", code="no_such_record")


def diff(first: int, second: int) -> Diff:
    return diff_rollouts(report(first), Record(first).spec(), report(second), Record(second).spec())
