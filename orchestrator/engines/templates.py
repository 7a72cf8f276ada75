"""A model's family, told by its chat template and its type. A fine-tune keeps those, whatever it is named."""

import re
from typing import NamedTuple

from orchestrator.engines.families import Family, family_of

_XML_CALLS = ("<function=", "<parameter=")
_JSON_CALLS = ("<tool_call>", "arguments")
_OPENS_A_THOUGHT = r"""<think>(\\n|\n)?['"] *-?}}"""
# The first that fits wins: a name in that family, a pattern for its `model_type`, and the marks in its template.
_MARKS = (
    ("gpt-oss", "gpt_oss", (r"<\|channel\|>",)),
    ("gemma-4", "gemma4.*", (r"<\|channel>",)),
    ("muse-glimmer", "muse_glimmer.*", ("<atem:",)),
    ("deepseek-v4", "deepseek_v4", ("<｜DSML｜tool_calls>",)),
    ("deepseek-v3.2", "deepseek_v32", ("<｜DSML｜function_calls>",)),
    ("deepseek-v3.1", "", ("<｜tool▁calls▁begin｜>", "thinking is defined")),
    ("deepseek-r1", "", ("<｜Assistant｜><think>",)),
    ("kimi-k2.5", "kimi_k25", (r"<\|tool_calls_section_begin\|>", "<think>")),
    ("kimi-k2", "", (r"<\|tool_calls_section_begin\|>",)),
    ("minimax-m3", "", ("<mm:think>",)),
    ("minimax-m2", "", ("<minimax:tool_call>",)),
    ("glm-4.7", "glm4_moe_lite|glm_moe_dsa", ("<arg_key>", r"""['"]<tool_call>['"] *[+~]""")),
    ("glm-4.5", "", ("<arg_key>", "<arg_value>")),
    ("seed-oss", "", ("<seed:think>",)),
    ("nemotron-3", "", (*_XML_CALLS, "truncate_history_thinking")),
    ("qwen3.5", "", (*_XML_CALLS, f"enable_thinking|{_OPENS_A_THOUGHT}")),
    ("qwen3-coder", "", _XML_CALLS),
    ("qwen3", "", (*_JSON_CALLS, "enable_thinking")),
    ("qwen3-8b-thinking", "", (*_JSON_CALLS, _OPENS_A_THOUGHT)),
    ("qwen3-8b-instruct", "", _JSON_CALLS),
)
_THINKS_UNLESS_TOLD = re.compile(r"\b(enable_)?thinking is false|is defined and not (enable_)?thinking\b")


class Recognised(NamedTuple):
    family: Family
    by: str
    """`template`, `type`, `name`, or empty for a model that nothing tells."""
    thinks_by_default: bool


def recognise(name: str, model_type: str, template: str) -> Recognised:
    named = family_of(name)
    family, by = named, "name" if named.pattern else ""
    for member, types, marks in _MARKS:
        marked = all(re.search(mark, template) for mark in marks)
        if marked or (types and re.fullmatch(types, model_type)):
            family, by = family_of(member), "template" if marked else "type"
            break
    else:
        if not named.pattern and "enable_thinking" in template and "<think>" in template:
            family, by = family_of("qwen3")._replace(tools={}), "template"
    if named.pattern and all(named is not family_of(member) for member, _, _ in _MARKS):
        # Other makers borrow these marks, and only the name tells their models apart.
        family, by = named, "name"
    thinks = family.thinks == "always" or (family.thinks == "usually" and bool(_THINKS_UNLESS_TOLD.search(template)))
    return Recognised(family, by, thinks and bool(family.reasoning))
