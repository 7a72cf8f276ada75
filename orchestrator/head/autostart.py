"""The head's part in turning autostart on and off. The laptop does what needs root, since it can ask for a password."""

from orchestrator.api import RootChange
from orchestrator.cluster import gateways
from orchestrator.cluster.outside import Outside
from orchestrator.config.inventory import Inventory
from orchestrator.head.takeover import repair_script, upgrade_head
from orchestrator.health.autostart import changes_to_turn_on, reload_warning
from orchestrator.records.events import Emit
from orchestrator.records.lock import refuse_if_busy
from orchestrator.records.state import update_state
from orchestrator.records.team import Team, load_team, update_team
from orchestrator.rollout import transitions
from orchestrator.threads import each


def plan_autostart(outside: Outside, inventory: Inventory, every: float) -> tuple[list[RootChange], str]:
    with outside.connect(inventory) as cluster:
        facts = each([node.name for node in inventory.nodes], cluster.facts)
    changes = changes_to_turn_on(inventory, facts.values(), repair_script(), every)
    return changes, reload_warning(facts[inventory.head.name])


def prepare_autostart(outside: Outside, user: str, emit: Emit) -> None:
    upgrade_head(outside, user, emit)
    refuse_if_busy()


def record_autostart(outside: Outside, every: float | None, user: str, emit: Emit) -> None:
    upgrade_head(outside, user, emit)
    update_state(transitions.autostart_set, every)


def stop_gateway(outside: Outside) -> None:
    # While the team has a port for it, the timer's next health check would start it again.
    if load_team().gateway:
        update_team(Team.without_the_gateway)
    gateways.stop()
