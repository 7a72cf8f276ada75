"""The commands that read recorded rollouts."""

from typing import Annotated

import typer

from orchestrator.cli.shared import Deployment, InventoryOption, Json, console, failing_cleanly, print_json, say
from orchestrator.errors import Refusal


def history(
    deployment: Deployment = None,
    inventory: InventoryOption = None,
    limit: Annotated[int, typer.Option("-n", "--limit", min=1, help="How many to show.")] = 100,
    as_json: Json = False,
) -> None:
    """List the recorded rollouts, newest first.

    Example: orchestrate history -n 10
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.operations.history import history as read_history
        from orchestrator.reports.terminal import render_history

        with connection.at_head(inventory) as head:
            reports, damaged = head.call(read_history, deployment, limit)
        connection.warn(damaged)
        if as_json:
            keys = {"number", "deployment", "verdict", "summary", "trigger", "user", "started", "seconds", "restarted"}
            rows = [found.model_dump(mode="json", include=keys) for found in reports]
            print_json({"format": 1, "rollouts": rows, "findings": [problem.model_dump() for problem in damaged]})
        else:
            console().print(render_history(reports))


def report(
    number: Annotated[int | None, typer.Argument(help="By default, the newest.")] = None,
    inventory: InventoryOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as Markdown.")] = False,
    html: Annotated[bool, typer.Option("--html", help="Print it as one self-contained page.")] = False,
    as_json: Json = False,
) -> None:
    """Show a rollout's whole report.

    Example: orchestrate report 12 --html > report.html
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.operations.history import report as read_report

        if markdown + html + as_json > 1:
            raise Refusal("Choose one of --markdown, --html and --json.", code="usage")
        with connection.at_head(inventory) as head:
            found, damaged = head.call(read_report, number)
        connection.warn(damaged)
        if as_json:
            print_json(found.model_dump(mode="json"))
        elif html:
            from orchestrator.reports.html import render_html

            say(render_html(found))
        elif markdown:
            from orchestrator.reports.markdown import render_markdown

            say(render_markdown(found))
        else:
            from orchestrator.reports.terminal import render_report

            console().print(render_report(found, full=True))


def diff(
    first: Annotated[int, typer.Argument(metavar="A", help="A rollout's number.")],
    second: Annotated[int, typer.Argument(metavar="B", help="Another's.")],
    inventory: InventoryOption = None,
    as_json: Json = False,
) -> None:
    """Show what changed between two rollouts: settings, findings and speed.

    Example: orchestrate diff 11 12
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.operations.history import diff as read_diff
        from orchestrator.reports.terminal import render_diff

        with connection.at_head(inventory) as head:
            changes = head.call(read_diff, first, second)
        if as_json:
            print_json(changes.model_dump(mode="json"))
        else:
            console().print(render_diff(changes))
