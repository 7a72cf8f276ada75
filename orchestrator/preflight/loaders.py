"""The loaders that a trial found in an image. They hold for any model and flags, so they outlast that trial."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.planning.context import Context
from orchestrator.preflight import cache


def _entry(context: Context, node: str) -> Path:
    spec = context.spec
    changes = spec.model_dump(mode="json", include={"mods", "patches"})
    setting = spec.recipe.model_dump(mode="json", include={"engine", "process", "before"})
    return cache.entry(context.state, node, spec.pins.images.get(node), setting, changes, kind="loaders")


def note_offered(context: Context, node: str, answers: Mapping[str, str]) -> None:
    if "loaders" in answers:
        cache.save(_entry(context, node), {"loaders": answers["loaders"]})


def offered(context: Context) -> set[str] | None:
    """None until a trial has told."""
    entries = filter(None, (cache.load(_entry(context, node.name)) for node in context.spec.nodes))
    lists = [set(entry.get("loaders", "").split()) for entry in entries]
    return set.intersection(*lists) if lists else None
