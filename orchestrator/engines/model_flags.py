"""Flags whose values name a model or a file that goes with one, and how those are found in `args`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.engines.flags import Args

Kind = Literal["model", "draft", "adapter", "projector", "template", "tokenizer", "config", "extra"]
WHOLE = r"(?s)(.+)"
AFTER_ITS_NAME = r"(?s)^(?:[^=]*=)?(.+)"


@dataclass(frozen=True)
class ModelFlag:
    kind: Kind
    spellings: tuple[str, ...]
    field: str = ""
    """Where the value is JSON, the field that holds the model; `*` for each one."""
    pattern: str = WHOLE
    """Where it is other text, this finds each model."""
    takes_names: bool = True
    """It takes a Hugging Face name as well as a path."""
    revision: str = ""
    """The field beside `field`, or else the flag, that gives a name's revision."""


def models_in(flag: ModelFlag, args: Args) -> Iterator[tuple[str, str]]:
    """Each model that `args` gives this flag, as written, and the key that holds it."""
    for key, value in _settings(flag, args):
        if fields := _fields(key, value):
            found = [inner for name, inner in fields.items() if flag.field in (name, "*")]
        else:
            found = re.findall(flag.pattern, value) if isinstance(value, str) else []
        yield from ((text, key) for text in found if isinstance(text, str))


def revision_in(flag: ModelFlag, args: Args) -> str | None:
    places = [_fields(key, value) for key, value in _settings(flag, args)] if flag.field else [args]
    return next((str(place[flag.revision]) for place in places if place.get(flag.revision)), None)


def with_paths(flags: Sequence[ModelFlag], args: Args, paths: Mapping[str, str]) -> Args:
    """`args`, with each model that `paths` has written as its path."""
    placed = dict(args)
    for flag in flags:
        for name, key in models_in(flag, args):
            if paths.get(name, name) != name:
                placed[key] = _replaced(placed[key], name, paths[name])
    return placed


def _settings(flag: ModelFlag, args: Args) -> Iterator[tuple[str, object]]:
    for key, value in args.items():
        if key.partition(".")[0] in flag.spellings:
            yield from ((key, item) for item in (value if isinstance(value, list) else [value]))


def _fields(key: str, value: object) -> Mapping[str, object]:
    """JSON comes as a map, as text, or a field at a time in keys such as `flag.field`."""
    if "." in key:
        return {key.partition(".")[2]: value}
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def _replaced(value: Any, name: str, path: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(inner, name, path) for key, inner in value.items()}
    if isinstance(value, list):
        return [_replaced(inner, name, path) for inner in value]
    whole = rf'(?<![^=,"]){re.escape(name)}(?![^:,"])'
    return re.sub(whole, lambda _: path, value) if isinstance(value, str) else value
