"""`pull`: staging alone."""

from typing import Annotated

import typer

from orchestrator.authoring.load import load_spec
from orchestrator.cli.connection import at_head, whoami, with_workers
from orchestrator.cli.following import own_secrets
from orchestrator.cli.options import InventoryOption, Json, RecipeArgument, Settings
from orchestrator.cli.output import Result, show
from orchestrator.cli.progress import showing_progress
from orchestrator.config.spec import Pins
from orchestrator.findings import Finding
from orchestrator.operations.pull import pull as stage
from orchestrator.reports.outline import finding_items


class Pulled(Pins, Result):
    findings: list[Finding]


def pull(
    recipe: RecipeArgument,
    inventory: InventoryOption = None,
    settings: Settings = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Take the newest image and weights.")] = False,
    as_json: Json = False,
) -> None:
    """The old model serves meanwhile.

    Example: orchestrate pull qwen35-122b --refresh
    """
    with at_head(inventory) as head, showing_progress() as emit:
        spec, _ = load_spec(recipe, head.inventory, settings or (), strict=False)
        secrets, user = own_secrets(spec), whoami()
        pins, findings = with_workers(head, lambda: head.call(stage, spec, secrets, user, refresh, emit))
    lines = [
        f"{node}: {weights.path}" + (f", image {pins.images[node][:19]}" if pins.images else "")
        for node, weights in pins.weights.items()
    ]
    show(Pulled(**dict(pins), findings=findings), as_json, *lines, page=finding_items(findings))
