"""Stops a deployment's ranks, wherever they can be reached."""

from collections.abc import Iterable

from orchestrator.errors import OrchestrateError
from orchestrator.findings import Finding
from orchestrator.nodes.cluster import Cluster, try_each
from orchestrator.nodes.facts import Facts, Instance
from orchestrator.nodes.gather import gather
from orchestrator.rollout.evict import run_stops
from orchestrator.stale.stops import steps_for_ours


def remove_ranks(cluster: Cluster, facts: Facts, ranks: Iterable[Instance]) -> None:
    run_stops(cluster, facts.node, [steps_for_ours(facts, rank) for rank in ranks])


def tear_down(cluster: Cluster, nodes: Iterable[str], deployment: str) -> list[Finding]:
    """Gives a warning for each node where something may be left."""

    def clear(node: str) -> None:
        facts = gather(cluster[node], brief=True)
        remove_ranks(cluster, facts, (rank for rank in facts.instances if rank.deployment == deployment))

    return [
        Finding(code="ranks_left", severity="warning", node=node, message=f"A rank may be left: {error.message}")
        for node, error in try_each(dict.fromkeys(nodes), clear).items()
        if isinstance(error, OrchestrateError)
    ]
