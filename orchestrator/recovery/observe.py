"""What the nodes say of our ranks."""

from collections.abc import Iterable, Mapping
from typing import Literal

from orchestrator.errors import OrchestrateError
from orchestrator.model import Value
from orchestrator.nodes.cluster import Cluster, try_each
from orchestrator.nodes.facts import Facts, Instance
from orchestrator.nodes.gather import gather
from orchestrator.records.state import Deployment

Seen = Mapping[str, Facts | OrchestrateError]


class RankStatus(Value):
    name: str
    node: str
    state: Literal["running", "exited", "missing", "unknown"]
    exit_code: int | None = None


def look_at(cluster: Cluster, nodes: Iterable[str], *, brief: bool = True) -> Seen:
    return try_each(dict.fromkeys(nodes), lambda node: gather(cluster[node], brief=brief))


def instances_in(seen: Seen) -> list[Instance]:
    return [instance for facts in seen.values() if isinstance(facts, Facts) for instance in facts.instances]


def rank_statuses(name: str, deployment: Deployment, seen: Seen) -> list[RankStatus]:
    found = {instance.rank: instance for instance in instances_in(seen) if instance.deployment == name}
    expected = deployment.ranks if deployment.wanted else {}
    statuses = []
    for rank, node in (expected | {rank: instance.node for rank, instance in found.items()}).items():
        facts = seen.get(node)
        if instance := found.get(rank):
            status = RankStatus(name=rank, node=node, state="running" if instance.running else "exited")
            statuses.append(status.model_copy(update={"exit_code": instance.exit_code}))
        else:
            known = isinstance(facts, Facts) and (facts.containers is not None or not deployment.in_docker)
            statuses.append(RankStatus(name=rank, node=node, state="missing" if known else "unknown"))
    return statuses
