"""Finds, while the old model still serves, what would make a launch fail."""

from collections.abc import Mapping

from orchestrator.findings import Finding
from orchestrator.rollout.context import Context
from orchestrator.rollout.plan import Plan
from orchestrator.rollout.staging.models import ModelStaging
from orchestrator.rollout.staging.survey import latest_survey


def check_nodes(context: Context, plan: Plan) -> list[Finding]:
    """What needs neither image nor weights."""
    nodes = dict.fromkeys(rank.node for rank in plan.ranks if rank.runtime == "docker")
    return [
        Finding(code="docker_missing", severity="error", message=f"{node}: Docker is not installed.", node=node)
        for node in nodes
        if not context.facts[node].has_docker
    ]


def check_launch(context: Context, plan: Plan, *, staying: Mapping[str, int]) -> list[Finding]:
    """What needs the image or the weights, as far as `context.spec.pins` has them."""
    models = latest_survey(context).models.items()
    return [found for want, held in models for found in ModelStaging(context, want, held, context.spec.pins).problems()]
