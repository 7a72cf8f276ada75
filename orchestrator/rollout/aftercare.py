"""What follows a rollout: the recipe's `after` scripts, and a look at exposure."""

import ipaddress
from collections.abc import Iterator

from orchestrator.config.spec import Spec
from orchestrator.findings import Finding
from orchestrator.nodes import runtimes
from orchestrator.planning.context import Context
from orchestrator.planning.plan import Rank

_AFTER_SECONDS = 3600


def run_after_scripts(context: Context, rank: Rank) -> Iterator[Finding]:
    for script in context.spec.recipe.after:
        command = runtimes.exec_command(rank.runtime, rank.handle, script)
        done = context.cluster[rank.node].run(command, deadline=_AFTER_SECONDS)
        if done.status:
            message = f"An `after` script failed with status {done.status}: {done.complaint}"
            yield Finding(code="script_failed", severity="warning", node=rank.node, message=message)
            return


def exposure(spec: Spec) -> Iterator[Finding]:
    listen = spec.inventory.listen
    if not spec.inventory.api_key and listen != "localhost" and not ipaddress.ip_address(listen).is_loopback:
        message = f"Port {spec.recipe.port} listens on {listen} with no API key, so anyone on the network can use it."
        fix = "Set `api_key` in the inventory, or `listen: 127.0.0.1`."
        yield Finding(code="exposed_without_key", severity="warning", node=spec.nodes[0].name, message=message, fix=fix)
