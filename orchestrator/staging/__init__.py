"""Puts a recipe's image and weights on its nodes: fetched once, copied over the interconnect, and pinned."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.spec import Pins
from orchestrator.findings import Finding
from orchestrator.planning.context import Context
from orchestrator.planning.plan import Copy
from orchestrator.staging.holdings import Holdings, Place, read_holdings
from orchestrator.staging.images import ImageStaging, protect_images
from orchestrator.staging.models import ModelStaging

__all__ = ["Staged", "preview", "protect_images", "stage"]


@dataclass(frozen=True)
class Staged:
    pins: Pins
    findings: Sequence[Finding] = ()
    copies: Sequence[Copy] = ()
    """Still to be made."""
    holdings: Holdings | None = None
    """As last seen, so that pre-flight need not ask again."""
    weights: Place | None = None
    """A whole copy of the model, if any node has one."""
    image_seconds: float = 0
    download_seconds: float = 0


def preview(context: Context, known: Pins | None) -> Staged:
    """What is in place and whole, and what `stage` would move. It changes nothing and asks no hub or registry."""
    known = known or Pins()
    holdings = read_holdings(context, known, remember=False)
    image = ImageStaging(context, holdings.images, known) if holdings.images else None
    models = [ModelStaging(context, want, held, known) for want, held in holdings.models.items()]
    copies = [*(image.copies() if image else ()), *(copy for model in models for copy in model.copies())]
    weights = models[0].weights(whole_only=True)
    pins = Pins(images=image.ids if image else {}, revision=models[0].revision, weights=weights)
    return Staged(pins, copies=copies, holdings=holdings, weights=models[0].whole_copy)


def stage(context: Context, known: Pins | None, *, refresh: bool = False, exact: bool = False) -> Staged:
    """Keeps to `known` where it still can. `exact` refuses anything else, and `refresh` asks for the newest."""
    known = known or Pins()
    holdings = read_holdings(context, known, remember=True)
    models = [ModelStaging(context, want, held, known) for want, held in holdings.models.items()]
    findings = [finding for model in models for finding in model.prepare(refresh=refresh, exact=exact)]
    image = ImageStaging(context, holdings.images, known, exact=exact) if holdings.images else None
    began = time.monotonic()
    findings += image.run(refresh=refresh) if image else []
    has_image = time.monotonic()
    for model in models:
        model.run()
    weights = models[0].weights(whole_only=False)
    pins = Pins(images=image.ids if image else {}, revision=models[0].revision, weights=weights)
    return Staged(pins, findings, (), holdings, models[0].whole_copy, has_image - began, time.monotonic() - has_image)
