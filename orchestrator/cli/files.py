"""The commands that only read and write files: validate, list, import and schema."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.shared import (
    InventoryOption,
    Json,
    RecipeArguments,
    Settings,
    console,
    failing_cleanly,
    note,
    print_json,
    say,
)
from orchestrator.errors import Exit, Refusal
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator.config.inventory import Inventory
    from orchestrator.findings import Finding

_ROOM_FOR_DESCRIPTIONS = 60


def _describe(findings: "list[Finding]", indent: str = "") -> str:
    lines = [f"{indent}{f.severity}: {f.message}" + (f"\n{indent}  fix: {f.fix}" if f.fix else "") for f in findings]
    return "\n".join(lines)


def validate(
    recipes: RecipeArguments = None, inventory: InventoryOption = None, settings: Settings = None, as_json: Json = False
) -> None:
    """Check recipes, and warn of known traps. With no names, check every recipe that `list` shows.

    Example: orchestrate validate qwen35-122b ./mine.yaml
    """
    with failing_cleanly(as_json):
        from orchestrator.config.load import load_inventory, own_inventories
        from orchestrator.config.lookup import named_files

        has_inventory = inventory or len(own_inventories()) == 1
        chosen = load_inventory(inventory, allow_example=True) if has_inventory else None
        names = recipes or [f"{path.parent}/{path.name}" for path in named_files("recipes").values()]
        results = {name: _check(name, chosen, settings or [], must_fit=bool(inventory and recipes)) for name in names}
        bad = {name for name, findings in results.items() if any(f.severity == "error" for f in findings)}
        if as_json:
            entries = [
                {"recipe": name, "valid": name not in bad, "findings": [finding.model_dump() for finding in findings]}
                for name, findings in results.items()
            ]
            everything = [finding.model_dump() for findings in results.values() for finding in findings]
            print_json(
                {"format": 1, "verdict": "refused" if bad else "valid", "recipes": entries, "findings": everything}
            )
        else:
            for name, findings in results.items():
                state = "invalid" if name in bad else f"valid, {len(findings)} warning(s)" if findings else "valid"
                (note if name in bad else say)(f"{name}: {state}\n{_describe(findings, '  ')}".rstrip())
        if bad:
            raise typer.Exit(Exit.REFUSED)


def _check(name: str, inventory: "Inventory | None", settings: list[str], *, must_fit: bool) -> "list[Finding]":
    from orchestrator.authoring.load import load_recipe
    from orchestrator.config.load import read_assets
    from orchestrator.config.spec import Spec
    from orchestrator.findings import Finding

    try:
        file = load_recipe(name, settings, inventory)
        findings = file.warnings + read_assets(file, strict=False)[2]
        if inventory and must_fit:
            _ = Spec(name=file.name, recipe=file.recipe, inventory=inventory).nodes
    except Refusal as refusal:
        return [Finding.from_error(refusal)]
    return findings


def list_recipes(as_json: Json = False) -> None:
    """List the recipes in ./recipes, in your config folder and in the package.

    Example: orchestrate list
    """
    with failing_cleanly(as_json):
        from orchestrator.config.lookup import named_files

        rows = [_summary(name, path) for name, path in named_files("recipes").items()]
        if as_json:
            print_json({"format": 1, "recipes": rows})
            return
        from rich.table import Table

        table = Table(box=None, pad_edge=False)
        columns = ["name", "engine", "nodes", *["description"] * (console().width >= _ROOM_FOR_DESCRIPTIONS)]
        for column in columns:
            table.add_column(column.upper(), overflow="fold")
        for row in rows:
            cells = row | {"description": row["error"] or row["description"] or row["model"]}
            table.add_row(*(printable(str(cells[column] or "-")) for column in columns))
        console().print(table)


def _summary(name: str, path: Path) -> dict[str, object]:
    from orchestrator.authoring.load import load_recipe

    row: dict[str, object] = {"name": name, "path": str(path)}
    try:
        recipe = load_recipe(str(path)).recipe
    except Refusal as refusal:
        return row | dict.fromkeys(("engine", "model", "nodes", "description")) | {"error": refusal.message}
    fields = recipe.model_dump(include={"engine", "model", "description"})
    return row | fields | {"nodes": recipe.node_count, "error": None}


def import_recipe(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A sparkrun or spark-vllm-docker recipe.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="A file or folder; by default, print it.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it holds something else.")] = False,
    as_json: Json = False,
) -> None:
    """Convert a sparkrun or spark-vllm-docker recipe. Nothing in it is run.

    Example: orchestrate import theirs.yaml -o recipes/mine.yaml
    """
    with failing_cleanly(as_json):
        from orchestrator.authoring.community.output import converted_text
        from orchestrator.authoring.load import Imported, load_recipe
        from orchestrator.config.load import read_assets

        loaded = load_recipe(file)
        if not isinstance(loaded, Imported):
            raise Refusal(
                f"{loaded.path} is already one of orchestrate's recipes.", "Use it as it is.", code="cannot_import"
            )
        findings = loaded.warnings + read_assets(loaded, strict=False)[2]
        if output:
            output = output.expanduser()
            output = output / f"{loaded.name}.yaml" if output.is_dir() else output
        text = converted_text(loaded.conversion, loaded.path, (output or loaded.path).parent, loaded.notes)
        if output:
            _write(output, text, loaded.path, force=force)
        if as_json:
            result = {"dialect": loaded.conversion.dialect, "output": output and str(output), "recipe": text}
            print_json({"format": 1, **result, "findings": [finding.model_dump() for finding in findings]})
            return
        if not output:
            typer.echo(text.encode(), nl=False)
        if findings:
            note(_describe(findings))
        if output:
            say(f"Wrote {output}.")


def _write(output: Path, text: str, source: Path, *, force: bool) -> None:
    if output.is_file() and output.samefile(source):
        raise Refusal(f"{output} is the original.", "Give -o another path.", code="output_exists")
    if output.is_file() and not force and output.read_bytes() not in (b"", text.encode()):
        raise Refusal(f"{output} exists, and holds something else.", "Add --force to replace it.", code="output_exists")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refusal(f"Cannot write {output}: {error.strerror}.", "Give -o another path.", code="bad_file") from None


class Format(StrEnum):
    recipe = "recipe"
    inventory = "inventory"
    report = "report"


def schema(kind: Annotated[Format, typer.Argument(metavar="recipe|inventory|report")]) -> None:
    """Print a format's JSON Schema, for an editor or a script.

    Example: orchestrate schema recipe > recipe.schema.json
    """
    from orchestrator.config.inventory import Inventory
    from orchestrator.config.recipe import Recipe
    from orchestrator.config.schema import editor_schema
    from orchestrator.records.report import Report

    if kind is Format.report:
        print_json(Report.model_json_schema(mode="serialization"))
    else:
        print_json(editor_schema(Recipe if kind is Format.recipe else Inventory))
