"""What a server should prove, and how that follows from a recipe."""

from typing import Any, Literal

from orchestrator.config.ready import Capability, Ready, Task
from orchestrator.config.recipe import Recipe
from orchestrator.engines.flags import flag_value
from orchestrator.readiness.reply import parse_json

_SCHEMA_FLAGS = ("structured-outputs-config", "guided-decoding-backend", "grammar-backend")
_SWITCH_KEYS = ("enable_thinking", "thinking")


class Expectations(Ready):
    """A `ready:` section with what the flags imply filled in."""

    model: str | None = None
    """The name to ask for; by default the first that the server lists."""
    weights: str = ""
    """Where the model came from. It tells the family when the served name does not."""
    engine: str = ""
    key_required: bool = False
    """Whether a server that has been given a key, and answers without it, is at fault."""
    server_reasoning_budget: int | None = None
    """A cap on thinking that the server's own flags set."""

    def requires(self, capability: str) -> bool:
        return capability in (self.require or ())


def expectations_for(recipe: Recipe, served_name: str) -> Expectations:
    if recipe.decode:  # The decode servers write the replies.
        recipe = recipe.model_copy(
            update={"args": recipe.args | recipe.decode.args, "env": recipe.env | recipe.decode.env}
        )
    cap = str(_flag(recipe, "reasoning-budget") or recipe.env.get("SGLANG_MAX_THINK_TOKENS"))
    implied: dict[str, Any] = {
        "task": _task(recipe),
        "thinking": _default_thinking(recipe),
        "require": _required(recipe),
        "inline_reasoning": _inline(recipe),
    }
    return Expectations(
        **implied | recipe.ready.model_dump(exclude_none=True),
        model=served_name,
        weights=recipe.model,
        engine=recipe.engine,
        key_required=True,
        server_reasoning_budget=int(cap) or None if cap.isdecimal() else None,
    )


def _flag(recipe: Recipe, *names: str) -> Any:
    return next(filter(None, (flag_value(recipe.engine, recipe.args, name) for name in names)), None)


def _task(recipe: Recipe) -> Task | None:
    if _flag(recipe, "reranking", "rerank") or _flag(recipe, "pooling") == "rank" or _flag(recipe, "task") == "score":
        return "rerank"
    if _flag(recipe, "embedding", "embeddings") or _flag(recipe, "task", "convert") in ("embed", "embedding"):
        return "embed"
    return "chat" if _flag(recipe, "reasoning-parser", "tool-call-parser") else None


def _default_thinking(recipe: Recipe) -> Literal["on", "off"] | None:
    """Only a flag sets this. A family's default differs between its checkpoints, templates and engines."""
    if _flag(recipe, "reasoning-budget") == "0" or _flag(recipe, "reasoning") == "off":
        return "off"
    kwargs = _flag(recipe, "default-chat-template-kwargs", "chat-template-kwargs")
    kwargs = parse_json(kwargs) if isinstance(kwargs, str) else kwargs
    settings = [kwargs.get(key) for key in _SWITCH_KEYS] if isinstance(kwargs, dict) else []
    settings += [recipe.args.get(f"default-chat-template-kwargs.{key}") for key in _SWITCH_KEYS]
    if words := {str(setting).lower() for setting in settings} & {"true", "false"}:
        return None if len(words) > 1 else "on" if "true" in words else "off"
    variable = recipe.env.get("SGLANG_DEFAULT_THINKING") or recipe.env.get("SGLANG_ENABLE_THINKING") or ""
    wanted = _flag(recipe, "reasoning") == "on" or (recipe.engine == "sglang" and variable.lower() in ("true", "1"))
    return "on" if wanted else None


def _required(recipe: Recipe) -> tuple[Capability, ...]:
    schema = any(key.startswith(_SCHEMA_FLAGS) and value != "none" for key, value in recipe.args.items())
    tools = _flag(recipe, "enable-auto-tool-choice" if recipe.engine == "vllm" else "tool-call-parser")
    asked: dict[Capability, object] = {"schema": schema, "tools": tools}
    return tuple(capability for capability, wanted in asked.items() if wanted)


def _inline(recipe: Recipe) -> bool:
    return bool(
        _flag(recipe, "reasoning-format") in ("none", "deepseek-legacy")
        or _flag(recipe, "skip-chat-parsing")
        or keeps_thoughts_inline(str(_flag(recipe, "reasoning-parser")))
    )


def keeps_thoughts_inline(parser: str) -> bool:
    return parser.replace("_", "-").endswith("append-think")
