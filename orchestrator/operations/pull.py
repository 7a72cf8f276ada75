"""Stages a recipe's image and weights ahead of its rollout."""

from orchestrator import staging
from orchestrator.config.spec import Pins, Spec
from orchestrator.findings import Finding
from orchestrator.operations.preview import looking
from orchestrator.records.events import Emit
from orchestrator.records.lock import take_lock
from orchestrator.records.state import Refreshed, load_state, update_state
from orchestrator.rollout import intent
from orchestrator.rollout.prepare import known_pins


def pull(spec: Spec, secrets: dict[str, str], user: str, refresh: bool, emit: Emit) -> tuple[Pins, list[Finding]]:
    recipe = spec.recipe
    with take_lock(user, f"pulling {spec.name}", pre_empt=False) as lock, looking(spec, secrets, emit) as context:
        known = None if refresh else known_pins(spec, load_state().of(spec.name))
        staged = staging.stage(context, known, refresh=refresh)
        if refresh:
            fresh = Refreshed(image=recipe.image, model=recipe.model, revision=recipe.revision, pins=staged.pins)
            update_state(lock, intent.refreshed, spec.name, fresh)
        return staged.pins, list(staged.findings)
