"""Reading the records, on the head."""

from collections.abc import Iterator
from itertools import islice

from orchestrator.errors import Refusal
from orchestrator.findings import Finding
from orchestrator.records.files import Damaged
from orchestrator.records.lock import is_under_way, rollouts_under_way
from orchestrator.records.report import Report
from orchestrator.records.state import load_state
from orchestrator.records.store import Record, newest_first
from orchestrator.records.team import key_file
from orchestrator.reports.diff import Diff, diff_rollouts


def _ended(damaged: list[Finding]) -> Iterator[Report]:
    """Newest first. A record that cannot be read adds a warning to `damaged`."""
    running = [holder.number or 0 for holder in rollouts_under_way()]
    for record in newest_first():
        try:
            found = record.report()
        except Damaged as error:
            damaged.append(Finding.from_error(error).model_copy(update={"severity": "warning"}))
            continue
        if not (found.verdict == "interrupted" and running and record.number >= min(running)):
            yield found


def _numbered(number: int) -> Report:
    running, found = is_under_way(number), Record(number).report()
    if running and found.verdict == "interrupted":
        raise Refusal(f"Rollout {number} is still under way.", "`orchestrate attach` follows it.", code="busy")
    return found


def history(deployment: str | None, limit: int) -> tuple[list[Report], list[Finding]]:
    """The newest reports without their bulk, and a warning for each record that cannot be read."""
    damaged: list[Finding] = []
    reports = []
    for found in islice((found for found in _ended(damaged) if deployment in (None, found.deployment)), limit):
        readiness = found.readiness and found.readiness.model_copy(update={"probes": (), "findings": ()})
        bulk = {"ranks": (), "phases": (), "nodes": (), "stopped": (), "findings": found.findings[:1]}
        reports.append(found.model_copy(update={**bulk, "readiness": readiness}))
    return reports, damaged


def report(number: int | None) -> tuple[Report, list[Finding]]:
    """By default the newest that has ended, with a warning for each newer record that cannot be read."""
    if number is not None:
        return _numbered(number), []
    damaged: list[Finding] = []
    # A restore is passed over, since the failure's report tells of both.
    if found := next((found for found in _ended(damaged) if found.trigger != "restore"), None):
        return found, damaged
    if damaged:
        raise Damaged(damaged[0].message, damaged[0].fix, code=damaged[0].code)
    raise Refusal("No rollout has ended yet.", "`orchestrate up RECIPE` makes one.", code="no_such_record")


def diff(first: int, second: int) -> Diff:
    return diff_rollouts(_numbered(first), Record(first).spec(), _numbered(second), Record(second).spec())


def deployments(*, only_wanted: bool) -> list[str]:
    state = load_state()
    return state.wanted if only_wanted else list(state.deployments)


def where_it_serves(number: int) -> tuple[int, str | None]:
    """The port of a rollout's engine, and the file that holds the API key, if the head has one."""
    return Record(number).spec().engine_port, str(key_file()) if key_file().exists() else None
