"""From a name or a path to a checked inventory, and from a tree to a checked recipe."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.assets import AssetReader, find_mod, mod_name
from orchestrator.config.document import read_document
from orchestrator.config.inventory import Inventory
from orchestrator.config.lookup import config_dir, find, home_expanded, named_files
from orchestrator.config.recipe import Recipe
from orchestrator.config.rules import inventory_problems, pairing_problems, recipe_problems
from orchestrator.config.settings import apply_setting
from orchestrator.config.shape import build
from orchestrator.config.spec import File, Mod
from orchestrator.config.traps import traps
from orchestrator.config.tree import Map, Problem, bad_file, locate
from orchestrator.errors import Refusal
from orchestrator.findings import Finding


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    recipe: Recipe
    tree: Map
    warnings: list[Finding]

    @property
    def name(self) -> str:
        return deployment_name(self.path)


def deployment_name(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", path.stem).strip("_.-")[:100] or "recipe"


def _refuse_first(problems: Iterable[Problem], tree: Map) -> None:
    for problem in problems:
        raise bad_file(locate(tree, problem.path), problem.message, problem.fix, problem.code)


def as_warning(problem: Problem, tree: Map) -> Finding:
    message = f"{locate(tree, problem.path)}: {problem.message}"
    return Finding(code=problem.code, severity="warning", message=message, fix=problem.fix)


def read_inventory(path: Path) -> Inventory:
    return inventory_from(read_document(path))


def inventory_from(tree: Map) -> Inventory:
    if "engine" in tree or "model" in tree:
        raise bad_file(tree.where, "This is a recipe, not an inventory.", "Give -i a file that lists `nodes`.")
    inventory = build(Inventory, tree)
    _refuse_first(inventory_problems(inventory), tree)
    return inventory


def own_inventories() -> dict[str, Path]:
    """Those that may be chosen without being named. One that cannot be read counts: it may be the one meant."""

    def is_example(path: Path) -> bool:
        try:
            return read_inventory(path).example
        except Refusal:
            return False

    return {name: path for name, path in named_files("inventories", shipped=False).items() if not is_example(path)}


def load_inventory(name_or_path: str | None, *, allow_example: bool = False) -> Inventory:
    path = find("inventories", name_or_path) if name_or_path else _lone_inventory(allow_example)
    inventory = read_inventory(path)
    if inventory.example and not allow_example:
        message = f"{path} is an example, which serves only `validate` and `plan --offline`."
        fix = "Run `orchestrate init HOST...`, or copy the file, put in your nodes and remove `example: true`."
        raise Refusal(message, fix, code="example_inventory")
    return inventory


def _lone_inventory(allow_example: bool) -> Path:
    found = own_inventories()
    if len(found) > 1:
        fix = "Pick one with -i NAME, or set ORCHESTRATE_INVENTORY."
        raise Refusal(f"There are several inventories: {', '.join(found)}.", fix, code="several_inventories")
    if not found:
        message = f"There is no inventory of yours in ./inventories or {config_dir() / 'inventories'}."
        fix = "Run `orchestrate init HOST...` to write one, or give -i PATH."
        raise Refusal(message, fix + " To try an example, give -i two-sparks." * allow_example, code="no_inventory")
    return next(iter(found.values()))


def check_recipe(path: Path, tree: Map, settings: Sequence[str] = (), inventory: Inventory | None = None) -> RecipeFile:
    if "nodes" in tree and not {"engine", "model"} & set(tree):
        raise bad_file(tree.where, "This is an inventory, not a recipe.", "Give it with -i.")
    for setting in settings:
        apply_setting(tree, setting)
    recipe = build(Recipe, tree)
    _refuse_first(recipe_problems(recipe), tree)
    if inventory:
        _refuse_first(pairing_problems(recipe, inventory), tree)
    return RecipeFile(path, recipe, tree, [as_warning(trap, tree) for trap in traps(recipe)])


def read_assets(file: RecipeFile, *, strict: bool) -> tuple[tuple[Mod, ...], dict[str, File], list[Finding]]:
    """The mods, the patches and a warning for each that is missing. When strict, a missing one is a refusal."""
    reader, folder = AssetReader(), file.path.parent
    mods: list[Mod] = []
    patches: dict[str, File] = {}
    missing: list[Problem] = []
    for index, reference in enumerate(file.recipe.mods):
        name, at = mod_name(reference), ("mods", index)
        if name in ("", "..") or name in map(mod_name, file.recipe.mods[:index]):
            raise bad_file(
                locate(file.tree, at), f"The mod {reference!r} has no name of its own.", "Rename its folder."
            )
        if found := find_mod(reference, folder):
            mods.append(reader.mod(name, found))
        else:
            fix = f"Copy its folder to {folder / 'mods' / name}; `up` refuses without it."
            missing.append(Problem(at, f"The mod {reference} is not beside the recipe.", fix, "missing_mod"))
    for target, source in file.recipe.patches.items():
        if (path := folder / home_expanded(source)).exists():
            patches[target] = reader.file(path)
        else:
            fix = "Put the file there; `up` refuses without it."
            missing.append(Problem(("patches", target), f"The patch {path} does not exist.", fix, "missing_patch"))
    if strict:
        _refuse_first(missing, file.tree)
    return tuple(mods), patches, [as_warning(problem, file.tree) for problem in missing]
