"""The command that turns unattended relaunch and repair on and off."""

from collections.abc import Sequence
from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.shared import InventoryOption, Json, Yes, failing_cleanly, note, print_json, say

if TYPE_CHECKING:
    from orchestrator.recovery.autostart import RootChange
    from orchestrator.remote.head import Head


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


def autostart(
    switch: Annotated[Switch, typer.Argument(metavar="on|off", show_default=False)],
    inventory: InventoryOption = None,
    every: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="The pause between looks.")] = 30,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Relaunch after a reboot, and repair after a crash or a hang.

    Example: orchestrate autostart on
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection
        from orchestrator.recovery.autostart import changes_to_turn_off, changes_to_turn_on, record_autostart

        turning_on = switch is Switch.ON
        with connection.at_head(inventory) as head:
            if turning_on:
                changes = connection.with_workers(head, lambda: head.call(changes_to_turn_on, head.inventory, every))
            else:
                changes = changes_to_turn_off(head.inventory)
            for change in changes:
                for path, (_, text) in change.files.items():
                    note(f"# {change.node}: {path}\n{text}")
                for path in change.remove:
                    note(f"# {change.node}: remove {path}")
            if turning_on and not yes and connection.can_ask():
                connection.confirm("Install these?")
            # The head's change is the one that counts, so a worker that is off cannot leave the record wrong.
            _apply(head, changes[:1])
            head.call(record_autostart, every if turning_on else None, connection.whoami())
            _apply(head, changes[1:])
        if as_json:
            print_json({"format": 1, "autostart": turning_on, "changes": [c.model_dump(mode="json") for c in changes]})
        else:
            say(f"Autostart is {switch}.")


def _apply(head: "Head", changes: Sequence["RootChange"]) -> None:
    from orchestrator.cli.connection import can_ask
    from orchestrator.cli.init import ask_sudo_password
    from orchestrator.remote.here import shell_from_here
    from orchestrator.remote.root import run_as_root

    nodes = {node.name: node for node in head.inventory.nodes}
    for change in changes:
        with closing(shell_from_here(head.inventory, nodes[change.node])) as shell:
            run_as_root(shell, change.files, change.remove, change.commands, ask_sudo_password if can_ask() else None)
