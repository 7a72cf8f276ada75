"""Which models a recipe needs, where each may lie, and which of a repository's files it takes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from orchestrator.config.recipe import Recipe
from orchestrator.config.spec import Spec
from orchestrator.nodes.facts import Facts
from orchestrator.nodes.scripts.weights import choose_gguf

_OTHER_RUNTIMES = re.compile(
    r"^(original|metal|onnx|openvino|coreml|runs)/|\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite)$"
)
_PICKLED = re.compile(
    r"(^|/)(pytorch_model.*\.bin(\.index\.json)?|consolidated.*\.pth|training_args\.bin|optimizer\.pt)$"
)


@dataclass(frozen=True)
class Want:
    name: str
    """As the recipe has it."""
    repo: str | None
    """None for a path."""
    folders: tuple[str, ...]
    needs: tuple[str, ...]
    """What a whole copy has: any of `config`, `weights` and `tokenizer`."""
    gguf: str | None = None
    """A quantisation, a file, or empty for the default. None where the model is a folder."""
    revision: str | None = None
    extra: bool = False
    """The engine finds it by name, so it has to be in the cache, under `refs/main`."""
    mounted: bool = False
    """One of the recipe's own volumes brings it into the container."""

    def request(self, facts: Facts) -> dict[str, Any]:
        """What `scripts/weights.py` takes."""
        return {
            "want": {"needs": self.needs, "gguf": self.gguf, "revision": self.revision},
            "folders": [re.sub(r"^~(?=/|$)", lambda _: facts.home, folder) for folder in self.folders],
            "repo": self.repo and f"{facts.hub}/models--{self.repo.replace('/', '--')}",
        }

    def choose_files(self, names: Iterable[str]) -> list[str]:
        """Leaves out the same weights in other formats, which can double a download."""
        if self.gguf is not None:
            return choose_gguf(names, self.gguf)
        files = [name for name in names if not _OTHER_RUNTIMES.search(name)]
        if "weights" not in self.needs:
            return [name for name in files if not name.endswith(".safetensors") and not _PICKLED.search(name)]
        if any(name.endswith(".safetensors") and "/" not in name for name in files):
            return [name for name in files if "/" in name or not _PICKLED.search(name)]
        return files


def wants_of(spec: Spec) -> list[Want]:
    """The recipe's model comes first."""
    recipe = spec.recipe
    model = _path(recipe) if recipe.model_is_path else _hub(recipe, spec.inventory.models)
    return [model, *(_extra(recipe, name) for name in dict.fromkeys(recipe.extra_models))]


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
    }
    return tuple(name for name, is_needed in needed.items() if is_needed)


def _path(recipe: Recipe) -> Want:
    path = given = PurePosixPath(recipe.model)
    for volume in recipe.container.volumes if recipe.container else ():
        host, inside, *_ = [*volume.split(":"), ""]
        if inside and host.startswith(("/", "~")) and given.is_relative_to(inside):
            path = host / given.relative_to(inside)
    gguf = path.name if path.suffix == ".gguf" else "" if recipe.server.weights == "gguf" else None
    folder = path.parent if gguf else path
    return Want(recipe.model, None, (str(folder),), _needs(recipe, gguf), gguf, mounted=path is not given)


def _hub(recipe: Recipe, models: str | None) -> Want:
    repo, _, quant = recipe.model.partition(":")
    gguf = quant if quant or recipe.server.weights == "gguf" else None
    names = dict.fromkeys((repo, repo.rpartition("/")[2])) if models else ()
    folders = tuple(str(PurePosixPath(models or "", name)) for name in names)
    return Want(recipe.model, repo, folders, _needs(recipe, gguf), gguf, recipe.revision)


def _extra(recipe: Recipe, name: str) -> Want:
    repo, _, quant = name.partition(":")
    needs = ("weights",)
    if name == recipe.flag("tokenizer", "tokenizer-path"):
        needs = ("tokenizer",)
    elif name == recipe.flag("hf-config-path"):
        needs = ("config",)
    return Want(name, repo, (), needs, quant if quant or recipe.server.weights == "gguf" else None, extra=True)
