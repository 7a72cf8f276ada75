"""JSON Schemas for editors. They describe what people write, which is looser than what the models hold."""

import ast
import inspect
import itertools
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter

from orchestrator.config.recipe import Container
from orchestrator.config.shape import BARE_SECTIONS, alternatives, is_json_map, is_section
from orchestrator.config.values import Section

_SCALAR = ["string", "number", "boolean"]
_NULL = {"type": "null"}


def editor_schema(model: type[Section]) -> dict[str, Any]:
    schema = _section(model)
    schema["properties"] |= {"version": {"description": "The format of this file.", "enum": [1, "1"]}, "$schema": {}}
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"orchestrate {model.__name__.lower()}",
    }
    return header | schema | {"patternProperties": {"^x-": {}}}


def key_help(model: type[Section]) -> dict[str, str]:
    """The docstring under each field. Pydantic can read them too, but would at every start."""
    return {
        field.target.id: inspect.cleandoc(str(text.value.value))
        for section in model.__mro__
        if issubclass(section, Section)
        for definition in ast.parse(inspect.getsource(section)).body
        if isinstance(definition, ast.ClassDef)
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
        if isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def _section(model: type[Section]) -> dict[str, Any]:
    properties, described = {}, key_help(model)
    for name, field in model.model_fields.items():
        forms = _forms(field.rebuild_annotation(), is_args=name == "args") + [_NULL] * (not field.is_required())
        properties[name] = {"description": described[name], **_any_of(forms)}
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _any_of(forms: list[dict[str, Any]]) -> dict[str, Any]:
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(annotation: Any, is_args: bool = False) -> list[dict[str, Any]]:
    if is_args:
        return [{"type": "object"}]
    return [form for kind in alternatives(annotation, constrained=True) for form in _forms_of(kind)]


def _forms_of(kind: Any) -> list[dict[str, Any]]:
    if is_section(kind):
        shorthand = {"type": "string"} if kind is Container else {"type": "boolean"} if kind in BARE_SECTIONS else None
        return [_section(kind), *filter(None, [shorthand])]
    if is_json_map(alternatives(kind)[0]):
        return [{"type": "object"}]
    if get_origin(kind) is tuple:
        item = _any_of(_forms(get_args(kind)[0]))
        return [{"type": "array", "items": item}, item]
    if get_origin(kind) is dict:
        names = TypeAdapter(get_args(kind)[0]).json_schema()
        return [{"type": "object", "propertyNames": names, "additionalProperties": {"type": [*_SCALAR, "null"]}}]
    schema = TypeAdapter(kind).json_schema()
    if schema.get("enum") == ["on", "off"]:
        # An editor that follows YAML 1.1 sees a boolean in `thinking: on`.
        return [{"enum": ["on", "off", True, False]}]
    if schema.get("type") in ("integer", "number"):
        return [schema, {"type": "string", "pattern": "^[0-9.]+$"}]
    if schema.get("type") == "boolean":
        return [schema, {"enum": ["true", "false", "yes", "no", "on", "off"]}]
    if schema.get("type") == "string" and "enum" not in schema:
        return [schema | {"type": ["string", "number"]}]
    return [schema]
