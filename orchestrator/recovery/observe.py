"""What the nodes say of our ranks."""

from typing import Literal

from orchestrator.model import Value
from orchestrator.nodes.facts import Facts
from orchestrator.records.state import Deployment
from orchestrator.rollout.ownership import Seen, instances_in


class RankStatus(Value):
    name: str
    node: str
    state: Literal["running", "exited", "missing", "unknown"]
    exit_code: int | None = None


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
