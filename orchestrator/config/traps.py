"""Recipes that are valid but known to disappoint. Each is found here in no time, or later after a model load."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.recipe import Recipe
from orchestrator.config.shape import SWITCH
from orchestrator.config.tree import KeyPath, Problem
from orchestrator.engines.base import Args
from orchestrator.engines.flags import find_flag, flag_value


class Family(NamedTuple):
    """Models that share markers. Each field lists the parsers that fit, the usual one first."""

    pattern: str
    vllm: str
    sglang: str
    vllm_tools: str
    sglang_tools: str


_QWEN_XML = "qwen3_coder qwen3_xml"
# The first match wins. No reasoning parser means a model that does not think; no tool parser, that we do not know.
_FAMILIES = (
    Family(r"embed|rerank|-base\b|guard", "", "", "", ""),
    Family(r"r1-.*(distill|qwen)", "deepseek_r1 qwen3", "deepseek-r1 qwen3 qwen3-thinking", "", ""),
    Family(r"qwen-?3-coder", "", "", _QWEN_XML, "qwen3_coder"),
    Family(r"qwen-?3-(?!.*thinking).*instruct", "", "", "hermes", "qwen qwen25 hermes"),
    Family(r"qwen-?3\.[5-9]", "qwen3 deepseek_r1", "qwen3 qwen3-thinking deepseek-r1", _QWEN_XML, "qwen3_coder"),
    Family(r"qwen-?3-", "qwen3 deepseek_r1", "qwen3 qwen3-thinking deepseek-r1", "hermes", "qwen qwen25 hermes"),
    Family(r"deepseek-r1", "deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseekv3"),
    Family(r"deepseek-v3\.[12]", "deepseek_v3", "deepseek-v3", "deepseek_v31 deepseek_v32", "deepseekv31 deepseekv32"),
    Family(r"deepseek-v4-", "deepseek_v4", "deepseek-v4", "deepseek_v4", "deepseekv4"),
    Family(r"kimi-k2(\.[5-9]|-thinking)", "kimi_k2", "kimi_k2", "kimi_k2", "kimi_k2"),
    Family(r"glm-4\.[56]", "glm45", "glm45", "glm45", "glm glm45"),
    Family(r"glm-(4\.7|5)", "glm45 glm47", "glm45", "glm47", "glm47"),
    Family(r"gpt-oss", "openai_gptoss", "gpt-oss", "openai", "gpt-oss"),
    Family(r"minimax-m2", "minimax_m2", "minimax", "minimax_m2", "minimax-m2"),
    Family(r"minimax-m3", "minimax_m3", "minimax-m3", "minimax_m3", "minimax-m3"),
    Family(r"gemma-?4", "gemma4", "gemma4", "gemma4", "gemma4"),
    Family(r"nemotron-3", "nemotron_v3 deepseek_r1", "nemotron_3 deepseek-r1", "", ""),
    Family(r"magistral", "mistral", "mistral", "mistral", "mistral"),
    Family(r"muse-glimmer", "muse_glimmer", "muse", "muse_glimmer", "muse"),
)
_PER_NODE = re.compile(r"(NCCL|GLOO|TP)_SOCKET_IFNAME|NCCL_IB_HCA|UCX_NET_DEVICES|(VLLM|SGLANG)_HOST_IP|MASTER_ADDR")
_SECRET = re.compile(r"(^|_)(TOKEN|API_KEY|SECRET|PASSWORD)$")
_RISKY_FRACTION = 0.9
_RELATIVE_PATH = re.compile(r"(models?|checkpoints?|weights)/.*|.*\.(gguf|safetensors)")


def traps(recipe: Recipe) -> Iterator[Problem]:
    groups = {role: group for role, group in (("prefill", recipe.prefill), ("decode", recipe.decode)) if group}
    # The decode servers write the reply, so theirs are the parsers that count.
    serving = recipe.args | (recipe.decode.args if recipe.decode else {})
    if recipe.engine != "llamacpp":
        yield from _parsers(recipe, serving)
    if not recipe.model_is_path and ":" not in recipe.model and _RELATIVE_PATH.fullmatch(recipe.model):
        message = f"{recipe.model} looks like a relative path, but is taken for a Hugging Face name."
        fix = "For a path, give it as it is on the nodes, starting with / or ~."
        yield Problem(("model",), message, fix, "relative_model")
    yield from _values(recipe.engine, recipe.args, ("args",))
    yield from _env(recipe, recipe.env, ("env",))
    for role, group in groups.items():
        yield from _values(recipe.engine, group.args, (role, "args"))
        yield from _env(recipe, group.env, (role, "env"))


def _known_parsers(field: str) -> set[str]:
    fields = (field, field.replace("vllm", "sglang") if "vllm" in field else field.replace("sglang", "vllm"))
    return {name for family in _FAMILIES for each in fields for name in getattr(family, each).split()} | {"kimi"}


def _parsers(recipe: Recipe, args: Args) -> Iterator[Problem]:
    name = recipe.model.lower().replace("_", "-")
    name = name if recipe.model_is_path else name.rpartition("/")[2]
    family = next((family for family in _FAMILIES if re.search(family.pattern, name)), Family("", "", "", "", ""))
    reasoning, tools = args.get("reasoning-parser"), args.get("tool-call-parser")
    fitting = getattr(family, recipe.engine).split()
    thinks = recipe.ready.thinking == "on" or (fitting and recipe.ready.thinking != "off" and "gemma" not in name)
    configured = reasoning or recipe.ready.inline_reasoning or any(key.startswith("reasoning-config") for key in args)
    if thinks and not configured and not (recipe.engine == "vllm" and "gpt-oss" in name):
        message = "The model thinks, but no reasoning parser is set, so its thoughts will arrive in `content`."
        fix = f"Add `reasoning-parser: {fitting[0] if fitting else 'NAME'}` to `args`."
        yield Problem(("args",), message, fix, "no_reasoning_parser")
    for flag, field in (("reasoning-parser", recipe.engine), ("tool-call-parser", f"{recipe.engine}_tools")):
        given, fitting = str(args.get(flag)), getattr(family, field).split()
        # A name that we do not know may be newer than this table, or a plugin's.
        if fitting and given not in fitting and given in _known_parsers(field) and "chat-template" not in args:
            message = f"`{flag}: {given}` belongs to another family or engine than {recipe.model} on {recipe.engine}."
            yield Problem(("args", flag), message, f"Use {fitting[0]}.", "wrong_parser")
    if recipe.engine == "vllm" and bool(tools) != bool(args.get("enable-auto-tool-choice")):
        message = "vLLM calls tools only with both `enable-auto-tool-choice` and `tool-call-parser`."
        yield Problem(("args",), message, "Set both, or neither.", "tools_incomplete")
    elif "tools" in (recipe.ready.require or ()) and not tools:
        message = "`ready` requires tools, but no tool parser is set, so calls will stay text."
        yield Problem(("ready", "require"), message, "Add `tool-call-parser` to `args`.", "tools_incomplete")
    if "qwen3.8" in name and re.search(r"reasoning.effort\W+high", json.dumps(args)):
        message = "Qwen3.8's template raises an error on the reasoning effort `high`."
        yield Problem(("args",), message, "Use low, medium or xhigh.", "bad_effort")


def _values(engine: str, args: Args, path: KeyPath) -> Iterator[Problem]:
    for key, value in args.items():
        if not isinstance(value, str):
            continue
        if SWITCH.match(key) and value.lower() in ("yes", "no", "on", "off", "true", "false"):
            message = f"`{key}` looks like a switch, but the engine will be given the word {value!r} after it."
            yield Problem((*path, key), message, "Write true or false, without quotes.", "switch_with_value")
        elif re.match(r"\{+\s*['\"]|\{\w+\s*:", value) and not _is_json(value):
            message = f"The value of `{key}` looks like JSON, but is not valid JSON."
            yield Problem((*path, key), message, "Write it as a YAML map, which becomes JSON.", "bad_json")
    name = {"vllm": "gpu-memory-utilization", "sglang": "mem-fraction-static"}.get(engine, "")
    fraction = str(flag_value(engine, args, name)) if name and find_flag(engine, args, name) else "0"
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|1\.", fraction) or float(fraction) > 1:
        yield Problem(
            (*path, name), f"`{name}` is {fraction}, not a fraction.", "Write it like 0.8.", "memory_fraction"
        )
    elif float(fraction) > _RISKY_FRACTION:
        message = f"On a Spark, `{name}: {fraction}` leaves the system so little memory that it may freeze."
        yield Problem((*path, name), message, f"Stay at or below {_RISKY_FRACTION} on a Spark.", "memory_fraction")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _env(recipe: Recipe, env: dict[str, str], path: KeyPath) -> Iterator[Problem]:
    for name in filter(env.get, env):
        if name in ("SGLANG_DEFAULT_THINKING", "SGLANG_ENABLE_THINKING"):
            message = f"{name} reaches neither chat templates nor the reasoning parser: it does nothing, or leaks."
            fix = "Set `default-chat-template-kwargs` in `args`, or patch an SGLang that lacks that flag."
            yield Problem((*path, name), message, fix, "default_thinking_env")
        elif _PER_NODE.fullmatch(name) and recipe.node_count > 1:
            message = f"{name} can differ from node to node, and this gives every node the same."
            fix = "Remove it: it is derived from each node's `interconnect`."
            yield Problem((*path, name), message, fix, "per_node_env")
        elif _SECRET.search(name) and not env[name].isdigit():
            message = f"{name} looks like a secret, and `env` is shown in plans and kept in records."
            yield Problem((*path, name), message, f"Use `secrets: [{name}]` instead.", "secret_in_env")
