"""`status`: what runs now."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from orchestrator.cli.connection import at_head
from orchestrator.cli.options import Deployment, InventoryOption, Json
from orchestrator.cli.output import show
from orchestrator.cli.suggestions import completed
from orchestrator.errors import Exit
from orchestrator.text import duration, gib

if TYPE_CHECKING:
    from orchestrator.operations.status import Status


def status(deployment: Deployment = None, inventory: InventoryOption = None, as_json: Json = False) -> None:
    """Example: orchestrate status --json"""
    with at_head(inventory, deployment) as head:
        from orchestrator.operations.status import status as read_status  # It loads during the login.

        head.ensure_workers()
        found = head.call(read_status, head.inventory)
        if head.renew_access([node.name for node in found.nodes if not node.reachable]):
            found = head.call(read_status, head.inventory)
    shown = tuple(one for one in found.deployments if deployment in (None, one.name))
    found = completed(found.model_copy(update={"deployments": shown}))
    show(found, as_json, *_status_lines(found, deployment))
    states = {one.verdict if one.state == "running" else one.state for one in shown}
    if states & {"broken", "parked", "failed", "not_ready"} or (deployment and states <= {"down"}):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.DONE if states <= {"ready", "down"} else Exit.INCONCLUSIVE)


def _status_lines(found: "Status", asked_for: str | None) -> Iterator[str]:
    if holder := found.in_progress:
        yield f"{holder.user} has been {holder.doing} for {duration(max(0, time.time() - holder.since))}."
    if not found.deployments:
        yield f"{asked_for} is not deployed." if asked_for else "Nothing is deployed."
    for one in found.deployments:
        yield f"{one.name}: {one.state.replace('_', ' ')}" + (f" at {one.endpoint}" if one.state == "running" else "")
        if one.rollout:
            yield f"  rollout {one.rollout}: {one.verdict or 'no verdict yet'}; last good: {one.last_good or 'none'}"
        if one.detail:
            yield f"  {one.detail}"
        yield from (f"  warning: {finding.message} {finding.fix}" for finding in one.findings)
        for rank in one.ranks:
            place = "" if rank.name == rank.node else f" on {rank.node}"
            yield f"  {rank.name}{place}: {rank.state}" + ("" if rank.exit_code is None else f" ({rank.exit_code})")
    for node in found.nodes:
        yield f"{node.name}: {gib(node.memory_available or 0)} available" if node.reachable else node.problem
        yield from (f"  {name} is managed from {head or 'another head'}" for name, head in node.other_heads.items())
    yield f"autostart: {'on' if found.autostart else 'off'}"
