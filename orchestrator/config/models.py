"""Every model that a recipe's launch needs, and how each gets to the engine. No I/O."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from orchestrator.config.recipe import Recipe
from orchestrator.config.rules import HUB_NAME
from orchestrator.engines.base import Engine
from orchestrator.engines.flags import Args
from orchestrator.engines.model_flags import Kind, models_in, revision_in

HUB_IN_CONTAINER = "/root/.cache/huggingface/hub"
"""Community recipes and mods name this path outright."""
_FILE = re.compile(r".*\.(gguf|jinja2?|j2|json|txt|model|pt|bin|safetensors)")
_RELATIVE_PATH = re.compile(rf"(?=[\w./-]+$)(.*/.*|{_FILE.pattern})")


@dataclass(frozen=True)
class Named:
    name: str
    """As the recipe has it."""
    kind: Kind
    flag: str = ""
    """The key of `args` that names it, if one does."""
    on_hub: bool = False
    revision: str | None = None

    @property
    def is_full_path(self) -> bool:
        """What is neither this nor on the hub is relative to the engine's folder, where the image or a mod puts it."""
        return self.name.startswith(("/", "~/"))

    @property
    def is_file(self) -> bool:
        return not self.on_hub and (self.kind in ("template", "projector") or bool(_FILE.fullmatch(self.name)))


def named_by_flags(engine: Engine, args: Args) -> Iterator[Named]:
    """Passes over values that are no name or path, such as `ngram`, a built-in template or a template's own text."""
    for flag in engine.model_flags:
        for name, key in models_in(flag, args):
            if flag.takes_names and "/" in name and HUB_NAME.fullmatch(name) and not _is_relative_file(name):
                yield Named(name, flag.kind, key, on_hub=True, revision=revision_in(flag, args))
            elif re.fullmatch(r"~?/[^{\n\0]+", name) or _RELATIVE_PATH.fullmatch(name):
                yield Named(name, flag.kind, key)


def _is_relative_file(name: str) -> bool:
    return bool(_FILE.fullmatch(name.partition(":")[0]))


def other_models(recipe: Recipe) -> list[Named]:
    """All but the recipe's `model`, each once."""
    found = {named.name: named for args in recipe.args_by_group for named in named_by_flags(recipe.server, args)}
    if recipe.model not in recipe.extra_models:
        found.pop(recipe.model, None)
    extras = (Named(name, "extra", on_hub=True) for name in dict.fromkeys(recipe.extra_models) if name not in found)
    return [*found.values(), *extras]


def through_volumes(path: str, volumes: Iterable[str]) -> str | None:
    """What the innermost volume that holds a container's path has it as. A named volume gives no full path."""
    mounts = [(host, PurePosixPath(inside)) for host, inside, *_ in ([*volume.split(":"), ""] for volume in volumes)]
    holding = [(host, inside) for host, inside in mounts if inside.parts and PurePosixPath(path).is_relative_to(inside)]
    host, inside = max(holding, key=lambda mount: len(mount[1].parts), default=("", PurePosixPath()))
    return str(host / PurePosixPath(path).relative_to(inside)) if host else None


def in_a_volume(recipe: Recipe, path: str) -> str | None:
    return through_volumes(path, recipe.container.volumes) if recipe.container else None


def needs_a_mount(recipe: Recipe, named: Named) -> bool:
    """Whether it is a path of the nodes that nothing else brings into a container."""
    if not named.is_full_path or named.name in recipe.patches or in_a_volume(recipe, named.name):
        return False
    return not (recipe.container and named.name.startswith((f"{HUB_IN_CONTAINER}/", "/workspace/mods/")))


def cache_folder(repo: str) -> str:
    """What a repository's folder is called in a Hugging Face cache."""
    return f"models--{repo.replace('/', '--')}"
