"""How model families mark their thoughts and tool calls, and which parsers read them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import JsonValue

_TAG = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|scratchpad|inner_monologue)"
OPENER = re.compile(
    rf"<\|?{_TAG}\|?>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis(?:<\|message\|>)?"
    r"|\bto=self(?:<\|message\|>)?|<\|open\|>think<\|sep\|>|<\|(?:start|begin)_\w*(?:thinking|thought)\|>"
    r"|Here (?:is my thought process|are my reasoning steps):",
    re.IGNORECASE,
)
# `assistantfinal` and `assistant to=user` are what channel formats leave once special tokens are stripped.
CLOSER = re.compile(
    rf"<\|?/{_TAG}\|?>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final(?:<\|message\|>)?|assistantfinal"
    r"|assistant to=user(?:<\|message\|>)?|<\|close\|>think<\|sep\|>|<\|end_\w*(?:thinking|thought)\|>"
    r"|\[BEGIN FINAL RESPONSE\]",
    re.IGNORECASE,
)
TOOL_MARKUP = re.compile(
    r"<[|｜]?(?:\w+:)?(?:tool|function)[_▁]?calls?|<function[= ]|<arg_key>|｜DSML｜|<(?:\w+:)?invoke\b"
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|\bto=functions\.",
    re.IGNORECASE,
)
_SELF_TALK = re.compile(
    r"\A\s*(?:thought\n|(?-i:analysis[A-Z]))|\b(?:thinking|thought) process\b"
    r"|\b(?:the user|user) (?:is asking|ask(?:s|ed)|wants|says|said|just|has asked|requested)\b"
    r"|用户(?:问|想|询问|要求)",
    re.IGNORECASE,
)
_MUSING = re.compile(r"\A\W*(?:ok(?:ay)?|alright|hmm+|so|first|let me|let's|we need|we are|i need)\b", re.IGNORECASE)


def talks_to_itself(text: str) -> bool:
    """Whether the text opens as only a model's private thoughts do."""
    return bool(_SELF_TALK.search(text[:200]))


def muses(text: str) -> bool:
    """Whether the text opens as thoughts often do, and as a chatty answer might."""
    return bool(_MUSING.search(text))


def ends_in_thought(prompt: str) -> bool:
    """Whether a rendered prompt leaves the model inside its thoughts."""
    tail = prompt.rstrip()[-60:]
    return any(match.end() == len(tail) for match in OPENER.finditer(tail))


def split_thoughts(text: str) -> tuple[str, str]:
    """The thoughts and the answer in a text that no parser has split."""
    if closers := list(CLOSER.finditer(text)):
        return OPENER.sub("", text[: closers[-1].start()]), text[closers[-1].end() :]
    return (OPENER.sub("", text), "") if OPENER.search(text) else ("", text)


# Templates ignore the keys that they do not know, so one request can carry both common spellings.
_ON: Mapping[str, JsonValue] = {"enable_thinking": True, "thinking": True}
_OFF: Mapping[str, JsonValue] = {"enable_thinking": False, "thinking": False}


class Family(NamedTuple):
    pattern: str
    vllm: tuple[str, str] = ("", "")
    """The reasoning parser and the tool parser."""
    sglang: tuple[str, str] = ("", "")
    always_thinks: bool = False
    on: Mapping[str, JsonValue] = _ON
    off: Mapping[str, JsonValue] = _OFF
    inline_opener: str = ""
    """The template pre-fills this, so only a parser that keeps thoughts inline on purpose puts it in `content`."""


# The first match wins.
FAMILIES = (
    Family(r"deepseek-?r1", ("deepseek_r1", "deepseek_v3"), ("deepseek-r1", "deepseekv3"), always_thinks=True),
    Family(r"deepseek-?v4", ("deepseek_v4", "deepseek_v4"), ("deepseek-v4", "deepseekv4")),
    Family(r"deepseek-?v3\.2", ("deepseek_v3", "deepseek_v32"), ("deepseek-v3", "deepseekv32")),
    Family(r"deepseek-?v3\.1", ("deepseek_v3", "deepseek_v31"), ("deepseek-v3", "deepseekv31")),
    Family(r"qwen3-.*thinking", ("qwen3", "hermes"), ("qwen3-thinking", "qwen"), always_thinks=True),
    Family(r"qwen3(\.\d|-coder)", ("qwen3", "qwen3_coder"), ("qwen3", "qwen3_coder")),
    Family(r"qwen3\b", ("qwen3", "hermes"), ("qwen3", "qwen")),
    Family(r"kimi-?k2-thinking", ("kimi_k2", "kimi_k2"), ("kimi_k2", "kimi_k2"), always_thinks=True),
    Family(r"kimi-?k2", ("kimi_k2", "kimi_k2"), ("kimi_k2", "kimi_k2")),
    Family(r"glm-?4\.[56]", ("glm45", "glm45"), ("glm45", "glm")),
    Family(r"glm-?5\.3", ("glm45", "glm47"), ("glm45", "glm47"), always_thinks=True),
    Family(r"glm-?(4\.7|5)", ("glm45", "glm47"), ("glm45", "glm47")),
    Family(r"gpt-oss", ("openai_gptoss", "openai"), ("gpt-oss", "gpt-oss"), always_thinks=True),
    Family(
        r"minimax-?m2",
        ("minimax_m2", "minimax_m2"),
        ("minimax", "minimax-m2"),
        always_thinks=True,
        inline_opener="<think>",
    ),
    Family(
        r"minimax-?m3",
        ("minimax_m3", "minimax_m3"),
        ("minimax-m3", "minimax-m3"),
        on={**_ON, "thinking_mode": "enabled"},
        off={**_OFF, "thinking_mode": "disabled"},
    ),
    Family(r"gemma-?4", ("gemma4", "gemma4"), ("gemma4", "gemma4")),
    Family(r"nemotron-?3", ("nemotron_v3", ""), ("nemotron_3", "")),
    Family(r"magistral|ministral", ("mistral", "mistral"), ("mistral", "mistral")),
    Family(r"muse-glimmer", ("muse_glimmer", "muse_glimmer"), ("muse", "muse"), always_thinks=True),
    Family(
        r"seed-oss", ("seed_oss", "seed_oss"), on={**_ON, "thinking_budget": -1}, off={**_OFF, "thinking_budget": 0}
    ),
)


def family_of(*names: str) -> Family:
    known = (family for name in names for family in FAMILIES if re.search(family.pattern, name, re.IGNORECASE))
    return next(known, Family(""))
