"""Writes the key reference and the editors' schemas from the models: `python -m tests.config.reference`."""

import json
from typing import Literal, get_args, get_origin

from pydantic import TypeAdapter

from orchestrator.config.inventory import Inventory
from orchestrator.config.recipe import Recipe
from orchestrator.config.schema import editor_schema, key_help
from orchestrator.config.shape import alternatives, is_section
from tests.config.support import ROOT

INTRODUCTION = """\
# Recipe and inventory keys

Generated from the models by `python -m tests.config.reference`; a test fails when this page differs from them.
[Recipes](recipes.md) explains how to write the files.

A *duration* is `90s`, `20m`, `1h30m` or a number of seconds. A *size* is `512MiB`, `4GiB` or a number of bytes; `G`,
`GB` and `GiB` all count in powers of 1024. A *name* has letters, digits, `.`, `-` and `_`. A *variable* is the name of
an environment variable. Where a list is expected, one item needs no brackets.
"""
WORDS = {"string": "text", "integer": "whole number", "number": "number", "boolean": "true or false"}


def kind_of(kind):
    if is_section(kind):
        return "section"
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    if get_origin(kind) is tuple:
        return f"list of {kind_of(get_args(kind)[0])}"
    if get_origin(alternatives(kind)[0]) is dict:
        return "map"
    schema = TypeAdapter(kind).json_schema()
    return schema.get("title") or WORDS[schema["type"]]


def default_of(field, kind):
    value = field.default
    if field.is_required():
        return "required"
    if kind == "section" or value in (None, "", (), {}):
        return ""
    if kind == "duration":
        return f"`{value // 60:g}m`" if value % 60 == 0 else f"`{value:g}s`"
    if kind == "size":
        return f"`{value / 2**30:g}GiB`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def rows(model, prefix=""):
    for name, field in model.model_fields.items():
        assert name in key_help(model), f"{prefix}{name} has no docstring"
        kinds = alternatives(field.rebuild_annotation(), constrained=True)
        kind = ", or ".join(map(kind_of, kinds))
        meaning = " ".join(key_help(model)[name].split()).replace("|", "\\|")
        yield f"| `{prefix}{name}` | {kind} | {default_of(field, kind)} | {meaning} |"
        if is_section(kinds[0]):
            yield from rows(kinds[0], f"{prefix}{name}.")
        elif get_origin(kinds[0]) is tuple and is_section(item := get_args(kinds[0])[0]):
            yield from rows(item, f"{prefix}{name}[].")


def generated():
    page, files = INTRODUCTION, {}
    for model in (Recipe, Inventory):
        page += f"\n## {model.__name__}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
        page += "".join(f"{row}\n" for row in rows(model))
        files[ROOT / f"docs/schemas/{model.__name__.lower()}.json"] = json.dumps(editor_schema(model), indent=2) + "\n"
    return files | {ROOT / "docs/keys.md": page}


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
