"""A conversion as YAML: the text that `import` writes, and that same text read back for the other commands."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from orchestrator.authoring.community.convert import Conversion
from orchestrator.config.assets import find_mod
from orchestrator.config.document import parse
from orchestrator.config.tree import Map, Problem, locate
from orchestrator.text import printable

# Plain, these would be read as something other than this text: by us, or by an editor that checks the schema.
_NOT_PLAIN = re.compile(r"|~|null|true|false|yes|no|on|off", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_ORIGINS = {"args": "command", "nodes": "command", "port": "command", "before": "command", "patches": "pre_exec"}


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if _NUMBER.fullmatch(text):
            # Our reader keeps a number's text, so it needs no quotes.
            tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
            return self.represent_scalar(tag, text)
        if not text.isascii():
            return self.represent_scalar("tag:yaml.org,2002:str", text, style='"')
        style = "|" if "\n" in text else "'" if _NOT_PLAIN.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _without_empties(keys: dict[str, Any]) -> dict[str, Any]:
    cleaned = {key: _without_empties(value) if key in ("container", "ready") else value for key, value in keys.items()}
    return {key: value for key, value in cleaned.items() if value}


def recipe_text(keys: dict[str, Any], comments: list[str]) -> str:
    lines = [
        line
        for comment in comments
        for line in textwrap.wrap(
            printable(" ".join(comment.split())),
            118,
            initial_indent="# ",
            subsequent_indent="#   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]
    body = yaml.dump(_without_empties(keys), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
    return "".join(f"{line}\n" for line in lines) + body


def converted_tree(conversion: Conversion, original: Map) -> Map:
    """Its places are those of the original's keys, which is the file that the user can open."""
    text = recipe_text(conversion.keys, [])
    places, key = [], ""
    for line in text.split("\n"):
        key = line.partition(":")[0] if line[:1].isalpha() else key
        places.append(locate(original, [key if key in original else _ORIGINS.get(key, key)]))
    tree = parse(text, lambda number: places[min(number, len(places)) - 1])
    assert isinstance(tree, Map)
    return tree


def converted_text(conversion: Conversion, source: Path, folder: Path, notes: list[Problem]) -> str:
    """For a file in `folder`, from where the mods and patches must still be found."""

    def moved(reference: str, found: Path | None) -> str:
        return os.path.relpath(found.resolve(), folder.resolve()) if found else reference

    keys = dict(conversion.keys)
    if folder.resolve() != source.parent.resolve():
        keys["mods"] = [moved(mod, find_mod(mod, source.parent)) for mod in keys["mods"]]
        keys["patches"] = {target: moved(name, source.parent / name) for target, name in keys["patches"].items()}
    comments = [f"Imported from {source.name}, a {conversion.dialect} recipe."]
    return recipe_text(keys, comments + [f"- {note.message} {note.fix}" for note in notes])
