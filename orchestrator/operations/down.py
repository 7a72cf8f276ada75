"""Stops deployments, and records that they are to stay stopped."""

from orchestrator.config.inventory import Inventory
from orchestrator.disk import state_dir
from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.findings import Finding
from orchestrator.nodes.cluster import Cluster, try_each
from orchestrator.nodes.facts import Facts
from orchestrator.records.lock import take_lock
from orchestrator.records.state import load_state, update_state
from orchestrator.records.store import Record
from orchestrator.recovery.observe import instances_in, look_at
from orchestrator.rollout import intent
from orchestrator.rollout.evict import save_logs
from orchestrator.rollout.teardown import remove_ranks


def down(inventory: Inventory, name: str | None, everything: bool, user: str) -> tuple[list[str], list[Finding]]:
    """Gives the deployments that were stopped, and an error for each node where one may be left."""
    with take_lock(user, "stopping a deployment") as lock, Cluster(inventory, state_dir()) as cluster:
        state, seen = load_state(), look_at(cluster, (node.name for node in inventory.nodes))
        present = list(dict.fromkeys([*state.wanted, *(instance.deployment for instance in instances_in(seen))]))
        if name and name not in present and name not in state.deployments:
            known = f"What runs: {', '.join(present)}." if present else "Nothing runs."
            raise Refusal(f"There is no deployment named {name}.", known, code="not_running")
        if not name and not everything and len(present) > 1:
            raise Refusal(
                f"Several deployments run: {', '.join(present)}.", "Name one, or pass --all.", code="ambiguous"
            )
        names = [found for found in present if name in (None, found)]
        # The intent goes first: whatever happens next, no repair may bring these back.
        update_state(lock, intent.taken_down, names)
        ranks = [instance for instance in instances_in(seen) if instance.deployment in names]
        for stopped in names:
            folder = Record(state.of(stopped).current or 0).logs / "stopped"
            save_logs(cluster, [rank for rank in ranks if rank.deployment == stopped], folder, ())

        def clear(node: str) -> None:
            facts = seen[node]
            if not isinstance(facts, Facts):
                raise facts
            remove_ranks(cluster, facts, (rank for rank in ranks if rank.node == node))
            if facts.containers is None and any(state.of(stopped).in_docker for stopped in names):
                raise OrchestrateError(f"{node}: Docker did not answer.", code="docker_unavailable", node=node)

        nodes = {node for stopped in names for node in state.of(stopped).ranks.values() if node in seen}
        outcomes = try_each(sorted(nodes | {rank.node for rank in ranks}), clear)
        again = {"fix": "It will not be relaunched. Run `orchestrate down` again once the node answers."}
        return names, [Finding.from_error(error).model_copy(update=again) for error in outcomes.values() if error]
