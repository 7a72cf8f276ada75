"""The commands about what runs now."""

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.shared import Deployment, InventoryOption, Json, failing_cleanly, note, print_json, say
from orchestrator.errors import Exit
from orchestrator.text import duration, gib

if TYPE_CHECKING:
    from orchestrator.operations.status import Status


def status(deployment: Deployment = None, inventory: InventoryOption = None, as_json: Json = False) -> None:
    """Show what runs, and what the probes last made of it.

    Example: orchestrate status --json
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations.status import status as read_status

            head.ensure_workers()
            found = head.call(read_status, head.inventory)
        shown = tuple(one for one in found.deployments if deployment in (None, one.name))
        found = found.model_copy(update={"deployments": shown})
        if as_json:
            print_json(found.model_dump(mode="json"))
        else:
            say("\n".join(_status_lines(found)))
        states = {one.verdict if one.state == "running" else one.state for one in shown}
        if states & {"broken", "parked", "failed", "not_ready"} or (deployment and states <= {"down"}):
            raise typer.Exit(Exit.FAILED)
        raise typer.Exit(Exit.DONE if states <= {"ready", "down"} else Exit.INCONCLUSIVE)


def _status_lines(found: "Status") -> Iterator[str]:
    if holder := found.in_progress:
        yield f"{holder.user} has been {holder.doing} for {duration(max(0, time.time() - holder.since))}."
    if not found.deployments:
        yield "Nothing is deployed."
    for one in found.deployments:
        yield f"{one.name}: {one.state.replace('_', ' ')}" + (f" at {one.endpoint}" if one.state == "running" else "")
        yield f"  rollout {one.rollout}: {one.verdict or 'no verdict yet'}; last good: {one.last_good or 'none'}"
        if one.detail:
            yield f"  {one.detail}"
        for rank in one.ranks:
            place = "" if rank.name == rank.node else f" on {rank.node}"
            yield f"  {rank.name}{place}: {rank.state}" + ("" if rank.exit_code is None else f" ({rank.exit_code})")
    for node in found.nodes:
        yield f"{node.name}: {gib(node.memory_available or 0)} available" if node.reachable else node.problem
    yield f"autostart: {'on' if found.autostart else 'off'}"


def logs(
    deployment: Deployment = None,
    inventory: InventoryOption = None,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing new lines.")] = False,
    lines: Annotated[int | None, typer.Option("-n", "--lines", min=1, help="Only each rank's last lines.")] = None,
    rollout: Annotated[int | None, typer.Option(help="The logs that this rollout saved.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each line.")] = False,
) -> None:
    """Print every rank's log.

    Example: orchestrate logs -f -n 50
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.operations.logs import logs as read_logs
        from orchestrator.operations.logs import recorded_logs
        from orchestrator.records.events import Event
        from orchestrator.text import without_colours

        def show(event: Event) -> None:
            text = without_colours(event.text).splitlines()
            if event.kind != "log":
                note(event.text)
            elif as_json and text:
                say("\n".join(json.dumps({"format": 1, "rank": event.subject, "line": line}) for line in text))
            elif text:
                say("\n".join(f"{event.subject} | {line}" for line in text))

        with connection.at_head(inventory) as head:
            if rollout is None:
                head.ensure_workers()
                head.call(read_logs, head.inventory, deployment, lines, follow, show)
            else:
                head.call(recorded_logs, rollout, lines, show)


def down(
    deployment: Deployment = None,
    inventory: InventoryOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop every deployment.")] = False,
    as_json: Json = False,
) -> None:
    """Stop a deployment. It stays stopped, also after a reboot.

    Example: orchestrate down qwen35-122b
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.operations.down import down as stop

        with connection.at_head(inventory) as head:
            head.ensure_workers()
            stopped, problems = head.call(stop, head.inventory, deployment, everything, connection.whoami())
        connection.warn(problems)
        if as_json:
            print_json({"format": 1, "stopped": stopped, "findings": [problem.model_dump() for problem in problems]})
        else:
            say(f"Stopped {', '.join(stopped)}." if stopped else "Nothing was running.")
        raise typer.Exit(Exit.FAILED if problems else Exit.DONE)
