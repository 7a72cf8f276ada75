"""From a tree to a model: the forms people write become the one form that the model holds, or a clear refusal."""

import re
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import JsonValue, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.command import command_words
from orchestrator.config.document import refuse_duplicate, refuse_typography
from orchestrator.config.lookup import did_you_mean
from orchestrator.config.recipe import Container, Process, Ray, Router
from orchestrator.config.tree import Map, Text, Tree, as_bool, as_json, bad_file, is_blank, is_null, locate, where_is
from orchestrator.config.values import Section
from orchestrator.engines import ENGINES, USUAL
from orchestrator.engines.flags import Flags, FlagValue
from orchestrator.errors import Refusal

S = TypeVar("S", bound=Section)

SWITCH = re.compile(r"(enable|disable|no|trust|enforce|skip)-[^.]*$|jinja$|async-scheduling$|language-model-only$")
"""Flags whose name says that they take no value."""
BARE_SECTIONS = (Ray, Process, Router)
"""Sections that mean something by being there, so that `ray:` and `ray: true` are enough."""

_FLAG = re.compile(r"-?[A-Za-z0-9][A-Za-z0-9_-]*(\.[^\s=]+)?\+?")
_SYNONYMS = {"true": "on", "yes": "on", "false": "off", "no": "off"} | {
    str(engine).lower().replace(".", dot): name for name, engine in ENGINES.items() for dot in ".-"
}
_ELSEWHERE = {
    "image": "Put it under `container`.",
    "volumes": "Put it under `container`.",
    "host": "Use `ssh` for a node's address, and the inventory's `listen` for the server's.",
    "timeout": "Put it under `ready`.",
    "thinking": "Put it under `ready`.",
    "environment": "Did you mean `env`?",
    "flags": "Did you mean `args`?",
}
_EXPECTED = {
    "tuple_type": "a list",
    "dict_type": "a map of `key: value` lines",
    "model_type": "a map of `key: value` lines",
    "string_type": "one piece of text; quote it if it starts with [ or {, or holds `: `",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def build(model: type[S], tree: Map) -> S:
    """Also respells the tree's keys, so that `locate` finds a model's paths in it."""
    _check_version(tree)
    data = _section(model, tree, keyword(str(tree.get("engine", ""))), top=True)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False), tree) from None


def _check_version(tree: Map) -> None:
    version = tree.get("version")
    if isinstance(version, Text) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", version) and float(version) > 1:
        message = f"The file is version {version}, newer than the version 1 that this orchestrate reads."
        raise bad_file(version.where, message, "Upgrade orchestrate.", code="newer_format")


def alternatives(annotation: Any, constrained: bool = False) -> list[Any]:
    """The types that a key may hold, without None."""
    if get_origin(annotation) is Annotated and not constrained:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [
            kind for part in get_args(annotation) if part is not NoneType for kind in alternatives(part, constrained)
        ]
    return [annotation]


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section)


def is_json_map(kind: Any) -> bool:
    return get_origin(kind) is dict and get_args(kind)[1] is JsonValue


def _respell(tree: Map, names: list[str]) -> None:
    entries = list(tree.items())
    tree.clear()
    for name, (key, value) in zip(names, entries, strict=True):
        if name in tree:
            refuse_duplicate(Text(name, where_is(key)), locate(tree, [name]))
        tree[Text(name, where_is(key))] = value


def _copy(tree: Tree) -> Tree:
    """An alias shares its map with other places, whose keys are spelled by other rules."""
    if not isinstance(tree, Map):
        return tree
    copy = Map(tree)
    copy.where = tree.where
    return copy


def _section(model: type[Section], tree: Map, engine: str, top: bool = False) -> dict[str, object]:
    fields = model.model_fields
    for key in tree:
        refuse_typography(key)
    _respell(tree, [key.replace("-", "_") if key.replace("-", "_") in fields else key for key in tree])
    data: dict[str, object] = {}
    for key, value in tree.items():
        if key not in fields:
            if top and (key.startswith("x-") or key == "$schema" or (isinstance(value, Map) and value.aliased)):
                continue
            raise _unknown_key(model, key)
        kinds = alternatives(fields[key].annotation)
        if kinds[0] in BARE_SECTIONS and isinstance(value, Text) and (is_blank(value) or not is_null(value)):
            if value.lower() in ("", "true", "yes", "on"):
                data[str(key)] = {}
            elif value.lower() not in ("false", "no", "off"):
                data[str(key)] = str(value)
        elif is_null(value) and not (key == "models" and value == "~"):
            continue
        elif key == "version":
            data["version"] = 1 if value in ("1", "1.0") else value
        elif key == "description" and isinstance(value, Text):
            data["description"] = str(value).strip()
        else:
            value = tree[key] = command_words(value) if key == "command" else _copy(value)
            data[str(key)] = (
                _args(value, flags_of(engine, model is Router))
                if isinstance(value, Map) and key == "args"
                else _value(kinds, value, engine)
            )
    return data


def _unknown_key(model: type[Section], key: str) -> Refusal:
    names = list(model.model_fields)
    fix = _ELSEWHERE.get(key) or did_you_mean(key, names)
    if not fix and "args" in names and re.search("[-_]", key):
        fix = "An engine's flags go under `args`, and its variables under `env`."
    fix = fix or f"The keys here are: {', '.join(names)}."
    return bad_file(where_is(key), f"`{key}` is an unknown key.", fix)


def _value(kinds: list[Any], tree: Tree, engine: str) -> object:
    if is_json_map(kinds[0] if kinds else None):
        _refuse_typography_in(tree)
        return as_json(tree)
    listed = next((kind for kind in kinds if get_origin(kind) is tuple), None)
    item_kinds = alternatives(get_args(listed)[0]) if listed else []
    if isinstance(tree, list):
        tree[:] = [_copy(item) for item in tree if not is_blank(item)]
        return [_value(item_kinds, item, engine) for item in tree]
    if isinstance(tree, Map):
        if kinds and is_section(kinds[0]):
            return _section(kinds[0], tree, engine)
        return {str(key): _value([], value, engine) for key, value in tree.items()}
    refuse_typography(tree)
    if kinds and get_origin(kinds[0]) is Literal:
        return keyword(tree) if keyword(tree) in get_args(kinds[0]) else str(tree)
    if Container in kinds:
        return {"image": str(tree)}
    if listed and not (int in kinds and not tree[:1].isalpha()):
        return [str(tree)]
    return str(tree)


def keyword(text: str) -> str:
    return _SYNONYMS.get(text.lower(), text.lower())


def flags_of(engine: str, of_router: bool) -> Flags:
    """`engine` is as yet unchecked."""
    program = ENGINES[engine].router if of_router and engine in ENGINES else ENGINES.get(engine)
    return program.flags if program else Flags()


def _args(tree: Map, flags: Flags) -> dict[str, FlagValue]:
    for key in tree:
        refuse_typography(key)
        if not _FLAG.fullmatch(flags.key(key)):
            fix = "Write one `name: value` line for each flag, with plain dashes, as in `max-model-len: 8192`."
            raise bad_file(where_is(key), f"`{key}` is not a flag's name.", fix)
    _respell(tree, [flags.key(key) for key in tree])
    seen: dict[str, str] = {}
    for key in tree:
        if (first := seen.setdefault(flags.long_name(key), key)) != key:
            refuse_duplicate(Text(key, where_is(key)), f"{where_is(first)} as `{first}`")
    return {str(key): _flag(key, value) for key, value in tree.items()}


def _flag(key: str, tree: Tree) -> FlagValue:
    if is_blank(tree) and SWITCH.match(key):
        return True
    if is_blank(tree) or tree == []:
        fix = 'Give it a value, write `true` for a bare flag or `""` for empty text, or remove the line.'
        raise bad_file(where_is(key), f"The flag `{key}` has an empty value.", fix)
    _refuse_typography_in(tree)
    if isinstance(tree, Map):
        return {str(name): as_json(value) for name, value in tree.items()}
    if isinstance(tree, list):
        return [str(item) if isinstance(item, Text) else as_json(item) for item in tree]
    truth = as_bool(tree)
    return str(tree) if truth is None else truth


def _refuse_typography_in(tree: Tree) -> None:
    if isinstance(tree, Text):
        refuse_typography(tree)
    elif isinstance(tree, Map):
        for key, value in tree.items():
            refuse_typography(key)
            if is_blank(value) and re.search(r"\S:\S", key):
                raise bad_file(where_is(key), f"`{key}` is read as one key with no value.", "Put a space after `:`.")
            _refuse_typography_in(value)
    else:
        for item in tree:
            _refuse_typography_in(item)


def _explain(errors: list[ErrorDetails], tree: Map) -> Refusal:
    # A union fails once for each of its types; the one that got furthest is the one that was meant.
    error = max((other for other in errors if other["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
    steps = [step for step in error["loc"] if isinstance(step, int) or not re.search(r"\[|^(constrained-)?int$", step)]
    name = ".".join(step for step in steps if isinstance(step, str))
    where = locate(tree, steps)
    if error["type"] == "missing":
        example = {"version": "1", "engine": USUAL, "model": "OWNER/NAME"}.get(name, "...")
        return bad_file(where, f"The key `{name}` is missing or empty.", f"Add `{steps[-1]}: {example}`.")
    expected = _EXPECTED.get(error["type"]) or re.sub(r"^(Value error,|Input should be) ", "", error["msg"])
    # What was given for a secret's name may be the secret.
    shown = isinstance(error["input"], str) and not name.startswith(
        ("api_key", "secrets", "webhook", "heartbeat", "env")
    )
    given = f"cannot be {error['input'][:80]!r}" if shown else "is not valid"
    return bad_file(where, f"`{name}` {given}.", f"It must be {expected}.")
