"""What commands that talk to the head share: getting there, following a rollout, and showing how it ended."""

import getpass
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import NoReturn, TypeVar

import typer

from orchestrator.cli.progress import showing_progress
from orchestrator.cli.shared import console, note, print_json
from orchestrator.config.inventory import Inventory
from orchestrator.config.load import load_inventory
from orchestrator.config.secrets import read_secrets
from orchestrator.config.spec import Spec
from orchestrator.errors import Exit, OrchestrateError, Refusal
from orchestrator.findings import Finding
from orchestrator.nodes.shell import NoAnswer
from orchestrator.records.report import Report, Trigger
from orchestrator.records.store import Request
from orchestrator.remote.head import Head, connect

Result = TypeVar("Result")
ACCESS_CODES = ("ssh_denied", "host_key_unknown", "host_key_changed")
_EXITS = {
    "ready": Exit.DONE,
    "refused": Exit.REFUSED,
    "inconclusive": Exit.INCONCLUSIVE,
    "cancelled": Exit.INTERRUPTED,
}


@contextmanager
def at_head(inventory: str | None) -> Iterator[Head]:
    with connect(load_inventory(inventory), note) as head:
        yield head


def with_workers(head: Head, call: Callable[[], Result]) -> Result:
    head.ensure_workers()
    try:
        return call()
    except Refusal as refusal:
        if refusal.code not in ACCESS_CODES:
            raise
    head.ensure_workers(again=True)
    return call()


def whoami() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()


def new_request(trigger: Trigger, **options: object) -> Request:
    return Request.model_validate({"trigger": trigger, "user": whoami(), "started": datetime.now(UTC), **options})


def own_secrets(spec: Spec) -> dict[str, str]:
    from orchestrator.operations.submit import secret_names

    return read_secrets(secret_names(spec))


def warn(findings: list[Finding]) -> None:
    for finding in findings:
        note(f"{finding.severity}: {finding.message} {finding.fix}".rstrip())


def confirm(question: str) -> None:
    if not typer.confirm(question, err=True):
        raise Refusal("Nothing was changed.", code="not_confirmed")


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def follow(head: Head, number: int) -> Report:
    from orchestrator.operations import submit

    try:
        with showing_progress() as show:
            return head.call(submit.follow, number, show)
    except (KeyboardInterrupt, NoAnswer) as reason:
        lost = f"{reason.message}. " if isinstance(reason, NoAnswer) else ""
        note(f"{lost}Detached; rollout {number} goes on. `orchestrate attach` resumes, `orchestrate cancel` aborts.")
        raise typer.Exit(Exit.INTERRUPTED) from None


def finish(head: Head, report: Report, as_json: bool) -> NoReturn:
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        from orchestrator.reports.terminal import render_report

        console().print(render_report(report, full=False))
    if not head.is_this_machine:
        _keep_copy(head.inventory, report)
        _say_if_reachable(head, report)
    raise typer.Exit(_EXITS.get(report.verdict, Exit.FAILED))


def _keep_copy(inventory: Inventory, report: Report) -> None:
    from orchestrator.disk import state_dir
    from orchestrator.records.files import save

    path = state_dir() / "reports" / inventory.head.name / f"{report.number:06}.json"
    with suppress(OSError, OrchestrateError):
        save(path, report)
        note(f"A copy of the report is in {path}")


def _say_if_reachable(head: Head, report: Report) -> None:
    from urllib.parse import urlsplit

    from orchestrator.remote.here import endpoint_from_here

    port, node = urlsplit(report.endpoint).port, report.ranks[0].node if report.ranks else ""
    if port and any(node == known.name for known in head.inventory.nodes):
        url, reachable = endpoint_from_here(head.inventory, node, port)
        fix = f"The inventory's `listen` is {head.inventory.listen}."
        note(f"This machine reaches {url}/v1" if reachable else f"This machine cannot reach {url}/v1. {fix}")
