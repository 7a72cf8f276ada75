"""A schema binds, whether or not the model thinks, and the model still thinks under it."""

import re
from dataclasses import replace
from functools import cache, partial
from typing import Any

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.finishing import first_budget
from orchestrator.readiness.probe import Probe, any_answer
from orchestrator.readiness.questions import CAPITAL, SCHEMA, Question
from orchestrator.readiness.reply import Reply, parse_json
from orchestrator.readiness.run import Query
from orchestrator.threads import together

MOST_BRACES = 200


def violation(text: str, schema: dict[str, Any]) -> str | None:
    """How a text breaks a schema, if it does."""
    value = parse_json(text)
    if value is None and text.strip() != "null":
        return "is not JSON"
    import jsonschema
    import referencing.exceptions

    # An empty registry, so that a `$ref` is never fetched from the network.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except (referencing.exceptions.Unresolvable, RecursionError):
        return "cannot be checked, because a `$ref` in the schema leads nowhere"
    return f"breaks `{error.validator}` at {error.json_path}" if error else None


def _answer(probe: Probe, reply: Reply) -> str:
    """Leaked thoughts with no marker cannot be split off, and must not be held against the JSON that follows them."""
    text = reply.content
    if not probe.run.ledger.leaks:
        return text
    starts = [brace.start() for brace in re.finditer("{", text)][-MOST_BRACES:]
    return next((text[start:] for start in starts if parse_json(text[start:]) is not None), text)


def _under(schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    }


def _bind(probe: Probe, question: Question, schema: dict[str, Any], thinking: bool | None) -> None:
    should_think = schema is SCHEMA and thinking is not False and probe.run.thinks(thinking)
    arm = "" if thinking is None else f"With thinking {'on' if thinking else 'off'}: "

    @cache
    def thinks_without_it() -> bool:
        return probe.ask(Query(question, thinking), any_answer, attempts=1).thought

    def thought(request: Query, reply: Reply) -> Fault | None:
        lost = should_think and not reply.thought and not violation(reply.content, schema)
        # The model may simply see no need to think about this question.
        if lost and thinks_without_it():
            return Fault("schema_suppresses_reasoning", f"{arm}The model thinks, but not under a schema.", reply)
        return None

    # Most clients of structured output do not stream, so the default arm does not.
    request = Query(question, thinking, _under(schema), stream=thinking is not None)
    reply = probe.ask(request, thought)
    # A grammar that works cannot miss, so this needs no repeat, and a lucky one must not excuse it.
    if how := violation(_answer(probe, reply), schema):
        raise Fault("schema_ignored", f"{arm}The finished answer {how}", reply, reply.content)


def schema(probe: Probe) -> str:
    run = probe.run
    arms: list[bool | None] = [None]
    if run.can_switch:
        arms += [True, False] if run.thinks(True) and not run.thinks(False) else [False]
    together(partial(_bind, probe, CAPITAL, SCHEMA, thinking) for thinking in arms)
    return "A schema that the prompt never mentions binds" + (
        ", with thinking default, on and off." if True in arms else "."
    )


def own_schemas(probe: Probe) -> str:
    schemas = probe.run.expected.schemas
    together(partial(_bind, probe, Question(own.ask), own.json_schema, None) for own in schemas)
    return f"Each of the recipe's {len(schemas)} schemas binds."


def hidden_thoughts(probe: Probe) -> str:
    """A client that asks for no thoughts must still get its JSON. A server need not know the field."""
    request = Query(CAPITAL, extra=_under(SCHEMA) | {"include_reasoning": False}, stream=False)
    for _ in range(2):
        reply = probe.send(replace(request, max_tokens=first_budget(probe, request)))
        if reply.failure or reply.spoke or reply.thought or reply.ran_out or not reply.tokens:
            return "Asking for no thoughts does not lose the answer."
    message = f"Under a schema with `include_reasoning: false`, none of {reply.tokens} generated tokens came back."
    fix = "Have clients leave out `include_reasoning` when they send a schema. No known coding agent sends it."
    raise Fault("reasoning_dropped", message, reply, fix=fix, cause="include_reasoning")
