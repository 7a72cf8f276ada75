"""Which models a recipe needs, where each may lie, and which of a repository's files it takes."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from orchestrator.config.models import Named, cache_folder, in_a_volume, needs_a_mount, other_models
from orchestrator.config.recipe import Recipe
from orchestrator.config.spec import Spec
from orchestrator.nodes.facts import Facts
from orchestrator.nodes.scripts.weights import choose_gguf, choose_projector

_OTHER_RUNTIMES = re.compile(
    r"^(original|metal|onnx|openvino|coreml|runs)/|\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite)$"
)
_PICKLED = re.compile(
    r"(^|/)(pytorch_model.*\.bin(\.index\.json)?|consolidated.*\.pth|training_args\.bin|optimizer\.pt)$"
)
_CONSOLIDATED = re.compile(r"consolidated[^/]*\.safetensors(\.index\.json)?")
_SHARDED = re.compile(r"model[^/]*\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Want:
    name: str
    """As the recipe has it."""
    repo: str | None
    """None for a path."""
    folders: tuple[str, ...]
    needs: tuple[str, ...]
    """What a whole copy has: any of `config`, `weights`, `tokenizer` and `consolidated`."""
    gguf: str | None = None
    """A quantisation, a file, or empty for the default. None where the model is a folder."""
    revision: str | None = None
    extra: bool = False
    """Not the recipe's `model`. The engine finds its repository by name, so that has to be in the cache."""
    mounted: bool = False
    """One of the recipe's own volumes brings it into the container."""
    file: str = ""
    """All that is wanted of the folder, where that is no GGUF."""
    projector: bool = False
    """A vision projector beside the GGUF comes with it."""
    consolidated: bool = False
    """Of weights in two layouts, Mistral's are the ones to fetch."""

    def request(self, facts: Facts) -> dict[str, Any]:
        """What `scripts/weights.py` takes."""
        return {
            "want": {"needs": self.needs, "gguf": self.gguf, "revision": self.revision, "file": self.file},
            "folders": [re.sub(r"^~(?=/|$)", lambda _: facts.home, folder) for folder in self.folders],
            "repo": self.repo and f"{facts.hub}/{cache_folder(self.repo)}",
        }

    def choose_files(self, names: Collection[str]) -> list[str]:
        """Leaves out the same weights in other formats, which can double a download."""
        if self.gguf is not None:
            parts = choose_gguf(names, self.gguf)
            return [*parts, *(choose_projector(names, parts[0]) if parts and self.projector else ())]
        files = [name for name in names if not _OTHER_RUNTIMES.search(name)]
        if "weights" not in self.needs:
            return [name for name in files if not name.endswith(".safetensors") and not _PICKLED.search(name)]
        if any(map(_CONSOLIDATED.fullmatch, files)) and any(map(_SHARDED.fullmatch, files)):
            files = [name for name in files if not (_SHARDED if self.consolidated else _CONSOLIDATED).fullmatch(name)]
        if any(name.endswith(".safetensors") and "/" not in name for name in files):
            return [name for name in files if "/" in name or not _PICKLED.search(name)]
        return files


def wants_of(spec: Spec) -> list[Want]:
    """The recipe's model comes first."""
    recipe = spec.recipe
    model = _path(recipe) if recipe.model_is_path else _hub(recipe, spec.inventory.models)
    return [model, *filter(None, (_other(recipe, named) for named in other_models(recipe)))]


def _needs(recipe: Recipe, gguf: str | None) -> tuple[str, ...]:
    if gguf is not None:
        return ("weights",)
    if recipe.model_is_path and not recipe.server.weights:
        return ()
    own_tokenizer = not recipe.flag("tokenizer", "tokenizer-path", "skip-tokenizer-init")
    needed = {
        "config": not recipe.flag("hf-config-path"),
        "weights": recipe.flag("load-format") != "dummy",
        # Another tool may have cached only a part of the repository.
        "tokenizer": own_tokenizer and not recipe.model_is_path,
        # A copy that was fetched for another load format lacks these.
        "consolidated": recipe.flag("load-format") == "mistral",
    }
    return tuple(name for name, is_needed in needed.items() if is_needed)


def _path(recipe: Recipe) -> Want:
    path, mounted = _on_the_nodes(recipe, recipe.model)
    gguf = path.name if path.suffix == ".gguf" else "" if recipe.server.weights == "gguf" else None
    folder = path.parent if gguf else path
    return Want(recipe.model, None, (str(folder),), _needs(recipe, gguf), gguf, mounted=mounted)


def _on_the_nodes(recipe: Recipe, path: str) -> tuple[PurePosixPath, bool]:
    """And whether one of the recipe's volumes leads there."""
    outside = in_a_volume(recipe, path) or ""
    return (PurePosixPath(outside), True) if outside.startswith(("/", "~")) else (PurePosixPath(path), False)


def _hub(recipe: Recipe, models: str | None) -> Want:
    repo, _, quant = recipe.model.partition(":")
    engine = recipe.server
    gguf = quant if quant or engine.weights == "gguf" else None
    names = dict.fromkeys((repo, repo.rpartition("/")[2])) if models else ()
    folders = tuple(str(PurePosixPath(models or "", name)) for name in names)
    want = Want(recipe.model, repo, folders, _needs(recipe, gguf), gguf, recipe.revision)
    projector = bool(engine.projector_flag(recipe.args))
    return replace(want, projector=projector, consolidated=engine.reads_consolidated(recipe.args, repo))


def _other(recipe: Recipe, named: Named) -> Want | None:
    """None for what only the inside of a container has."""
    name = named.name
    needs = (named.kind,) if named.kind in ("tokenizer", "config") else ("weights",)
    if named.on_hub:
        repo, _, quant = name.partition(":")
        gguf = quant if quant or recipe.server.weights == "gguf" else None
        want = Want(name, repo, (), needs, gguf, named.revision, extra=True)
        return replace(want, consolidated=recipe.server.reads_consolidated(recipe.args, repo))
    path, mounted = _on_the_nodes(recipe, name)
    if name in recipe.patches or not (mounted or needs_a_mount(recipe, named)):
        return None
    want = Want(name, None, (str(path.parent if named.is_file else path),), (), extra=True, mounted=mounted)
    if path.suffix == ".gguf":
        return replace(want, needs=("weights",), gguf=path.name)
    if named.is_file:
        return replace(want, file=path.name)
    return replace(want, needs=needs if needs == ("weights",) else ())
