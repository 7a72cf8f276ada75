"""What the commands that start a rollout share: its secrets, following it, and showing how it ended."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import typer

from orchestrator.cli.output import note, show
from orchestrator.cli.progress import showing_progress
from orchestrator.config.inventory import Inventory
from orchestrator.config.secrets import read_secrets
from orchestrator.config.spec import Spec
from orchestrator.disk import state_dir
from orchestrator.errors import Exit, OrchestrateError
from orchestrator.nodes.shell import NoAnswer
from orchestrator.operations import submit
from orchestrator.operations.settle import secret_names
from orchestrator.records.events import Emit
from orchestrator.records.files import save
from orchestrator.records.report import Report
from orchestrator.remote.head import Head
from orchestrator.remote.here import endpoint_from_here
from orchestrator.reports.outline import report_outline

Ending = TypeVar("Ending")
_EXITS = {
    "ready": Exit.DONE,
    "refused": Exit.REFUSED,
    "inconclusive": Exit.INCONCLUSIVE,
    "cancelled": Exit.INTERRUPTED,
}


def own_secrets(spec: Spec) -> dict[str, str]:
    return read_secrets(secret_names(spec))


def follow(head: Head, number: int) -> Report:
    return until_it_ends(f"rollout {number}", lambda emit: head.call(submit.follow, number, emit))


def until_it_ends(what: str, following: Callable[[Emit], Ending]) -> Ending:
    try:
        with showing_progress() as emit:
            return following(emit)
    except (KeyboardInterrupt, NoAnswer) as reason:
        lost = f"{reason.message}. " if isinstance(reason, NoAnswer) else ""
        note(f"{lost}Detached; {what} goes on. `orchestrate attach` resumes, `orchestrate cancel` aborts.")
        raise typer.Exit(Exit.INTERRUPTED) from None


def finish(head: Head, report: Report, as_json: bool) -> NoReturn:
    show(report, as_json, page=report_outline(report, full=False))
    if not head.is_this_machine:
        _keep_copy(head.inventory, report)
        _say_if_reachable(head, report)
    raise typer.Exit(_EXITS.get(report.verdict, Exit.FAILED))


def _keep_copy(inventory: Inventory, report: Report) -> None:
    path = state_dir() / "reports" / inventory.head.name / f"{report.number:06}.json"
    with suppress(OSError, OrchestrateError):
        save(path, report)
        note(f"A copy of the report is in {path}")


def _say_if_reachable(head: Head, report: Report) -> None:
    port, node = urlsplit(report.endpoint).port, report.ranks[0].node if report.ranks else ""
    if port and any(node == known.name for known in head.inventory.nodes):
        url, reachable = endpoint_from_here(head.inventory, node, port)
        fix = f"The inventory's `listen` is {head.inventory.listen}."
        note(f"This machine reaches {url}/v1" if reachable else f"This machine cannot reach {url}/v1. {fix}")
