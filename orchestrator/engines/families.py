"""Model families, judged by name: whether they think, how that is switched, and the parsers that read them."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import JsonValue

# Templates ignore the keys that they do not know, so one request can carry both common spellings.
_ON: Mapping[str, JsonValue] = {"enable_thinking": True, "thinking": True}
_OFF: Mapping[str, JsonValue] = {"enable_thinking": False, "thinking": False}
Kind = Literal["reasoning", "tools"]


class Family(NamedTuple):
    pattern: str
    reasoning: Mapping[str, str] = {}
    """By engine, the parsers that fit, the usual one first."""
    tools: Mapping[str, str] = {}
    thinks: Literal["seldom", "usually", "always"] = "usually"
    on: Mapping[str, JsonValue] = _ON
    off: Mapping[str, JsonValue] = _OFF
    inline_opener: str = ""
    """The template pre-fills this, so only a parser that keeps thoughts inline on purpose puts it in `content`."""
    parsed_unasked_by: str = ""
    """The engine that needs no reasoning parser named for it."""

    def parsers(self, kind: Kind, engine: str) -> list[str]:
        return (self.reasoning if kind == "reasoning" else self.tools).get(engine, "").split()


def _by(vllm: str, sglang: str | None = None) -> dict[str, str]:
    return {"vllm": vllm, "sglang": vllm if sglang is None else sglang}


_QWEN = _by("qwen3 deepseek_r1", "qwen3 qwen3-thinking deepseek-r1")
_QWEN_XML, _HERMES = _by("qwen3_coder qwen3_xml", "qwen3_coder"), _by("hermes", "qwen qwen25 hermes")
_DEEPSEEK, _GLM, _KIMI = _by("deepseek_v3", "deepseek-v3"), _by("glm45 glm47", "glm45"), _by("kimi_k2")
_M3, _MUSE = _by("minimax_m3", "minimax-m3"), _by("muse_glimmer", "muse")
# The first match wins.
FAMILIES = (
    Family(r"r1-.*(distill|qwen)", _by("deepseek_r1 qwen3", "deepseek-r1 qwen3 qwen3-thinking"), thinks="always"),
    Family(r"deepseek-?r1", _by("deepseek_r1", "deepseek-r1"), _by("deepseek_v3", "deepseekv3"), "always"),
    Family(r"deepseek-?v3\.1", _DEEPSEEK, _by("deepseek_v31 deepseek_v32", "deepseekv31 deepseekv32")),
    Family(r"deepseek-?v3\.2", _DEEPSEEK, _by("deepseek_v32 deepseek_v31", "deepseekv32 deepseekv31")),
    Family(r"deepseek-?v4\.1", _by("deepseek_v41", "deepseek-v41 deepseek-v4"), _by("deepseek_v41", "deepseekv41")),
    Family(r"deepseek-?v4(?!\.\d)", _by("deepseek_v4", "deepseek-v4"), _by("deepseek_v4", "deepseekv4")),
    Family(r"qwen-?3-coder", tools=_QWEN_XML),
    Family(r"qwen-?3-.*thinking", _QWEN | {"sglang": "qwen3-thinking qwen3 deepseek-r1"}, _HERMES, "always"),
    Family(r"qwen-?3-.*instruct", tools=_HERMES),
    Family(r"qwen-?3\.\d", _QWEN, _QWEN_XML),
    Family(r"qwen-?3\b", _QWEN, _HERMES),
    Family(r"\bqwq\b", _by("deepseek_r1 qwen3", "deepseek-r1 qwen3 qwen3-thinking"), _HERMES, "always"),
    Family(r"kimi-?k3", _by("kimi_k3"), _by("kimi_k3")),
    Family(r"kimi-?k2(-thinking|\.7-code)", _KIMI, _KIMI, "always"),
    Family(r"kimi-?k2\.[5-9]", _KIMI, _KIMI),
    Family(r"kimi-?k2", tools=_KIMI),
    Family(r"kimi-?vl.*thinking", {"sglang": "kimi"}),
    Family(r"glm-?4\.[56]", _by("glm45"), _by("glm45", "glm glm45")),
    Family(r"glm-?5\.3", _GLM, _by("glm47"), "always"),
    Family(r"glm-?(4\.7|5)", _GLM, _by("glm47")),
    Family(r"gpt-oss", _by("openai_gptoss", "gpt-oss"), _by("openai", "gpt-oss"), "always", parsed_unasked_by="vllm"),
    Family(
        r"minimax-?m2", _by("minimax_m2", "minimax"), _by("minimax_m2", "minimax-m2"), "always", inline_opener="<think>"
    ),
    Family(r"minimax-?m3", _M3, _M3, on={**_ON, "thinking_mode": "enabled"}, off={**_OFF, "thinking_mode": "disabled"}),
    Family(r"gemma-?4", _by("gemma4"), _by("gemma4"), "seldom"),
    Family(r"nemotron-?3", _by("nemotron_v3 deepseek_r1", "nemotron_3 deepseek-r1")),
    Family(r"magistral|ministral.*reasoning", _by("mistral"), _by("mistral")),
    Family(r"ministral", _by("mistral"), _by("mistral"), "seldom"),
    Family(r"muse-glimmer", _MUSE, _MUSE, "always"),
    Family(r"\bstep-?3\.[57]", _by("step3p5", "step3p5 step3"), _by("step3p5", "step3p5 qwen3_coder"), "always"),
    Family(r"(^|/)step-?3(-fp8)?$", _by("step3"), _by("step3"), "always"),
    Family(
        r"\bhy-?3\b",
        _by("hy_v3", "hunyuan"),
        _by("hy_v3", "hunyuan"),
        "seldom",
        on={**_ON, "reasoning_effort": "high"},
        off={**_OFF, "reasoning_effort": "no_think"},
    ),
    Family(r"k2-horizon", _by("k2_horizon"), _by("k2_horizon"), "always"),
    Family(r"inkling-?2\b", _by("inkling"), {"sglang": "inkling2"}),
    Family(r"inkling", _by("inkling"), _by("inkling")),
    Family(r"\bmimo-v2", _by("mimo qwen3", "mimo qwen3"), _by("mimo qwen3_xml qwen3_coder", "mimo")),
    Family(r"\blaguna-", _by("poolside_v1"), _by("poolside_v1")),
    Family(r"command-a-reasoning", {"vllm": "cohere_command3"}, {"vllm": "cohere_command3"}),
    Family(r"command-a-plus|north-mini-code", _by("cohere_command4"), _by("cohere_command4")),
    Family(
        r"seed-oss",
        {"vllm": "seed_oss"},
        {"vllm": "seed_oss"},
        on={**_ON, "thinking_budget": -1},
        off={**_OFF, "thinking_budget": 0},
    ),
)


def plain_name(model: str) -> str:
    """The part of a name or a path that may tell the family. An owner's name does not."""
    return (model if model.startswith(("/", "~")) else model.split("/", 1)[-1]).lower().replace("_", "-")


def family_of(*names: str) -> Family:
    known = (family for name in names for family in FAMILIES if re.search(family.pattern, plain_name(name)))
    return next(known, Family(""))


def is_known_parser(kind: Kind, name: str) -> bool:
    return any(
        name in family.parsers(kind, engine) for family in FAMILIES for engine in (*family.reasoning, *family.tools)
    )
