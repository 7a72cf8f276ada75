"""The command that takes the tool off the nodes."""

from typing import Annotated

import typer

from orchestrator.cli.shared import InventoryOption, Json, Yes, failing_cleanly, note, print_json, say
from orchestrator.errors import Refusal


def uninstall(
    inventory: InventoryOption = None,
    records: Annotated[bool, typer.Option("--records", help="Remove the recorded rollouts too.")] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Remove the Hugging Face models that recorded rollouts used too.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Stop every deployment, and remove what orchestrate put on the nodes. Models and records stay unless asked.

    Example: orchestrate uninstall --records
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.cli.init import ask_sudo_password
        from orchestrator.config.load import load_inventory
        from orchestrator.remote.head import connect
        from orchestrator.setup import uninstall as removal

        chosen, model_names = load_inventory(inventory), []
        if models:
            with connect(chosen, note) as head:
                model_names = head.call(removal.recorded_models)
        with removal.finding(chosen, records, model_names) as found:
            names = {node.facts.node: node.names for node in found}
            for node, listed in names.items():
                note("\n  ".join([f"To remove from {node}:", *(listed or ["nothing"])]))
            if any(names.values()):
                if not yes and not connection.can_ask():
                    raise Refusal("Nothing was changed.", "Pass --yes to remove these.", code="not_confirmed")
                if not yes:
                    connection.confirm("Remove these?")
                removal.uninstall(
                    chosen, found, connection.whoami(), ask_sudo_password if connection.can_ask() else None, note
                )
        if as_json:
            print_json({"format": 1, "verdict": "done", "removed": names})
        else:
            say(f"Uninstalled from {', '.join(names)}.")
