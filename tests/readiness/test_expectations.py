import pytest
from pydantic import ValidationError

from orchestrator.config.ready import Ready
from orchestrator.config.recipe import Recipe
from orchestrator.readiness import expectations_for

TOOLS = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}


@pytest.mark.parametrize(
    ("engine", "keys", "name", "value"),
    [
        ("vllm", {}, "require", ()),
        ("vllm", {"args": {"reasoning-parser": "qwen3"}}, "thinking", None),
        ("vllm", {"args": TOOLS}, "require", ("tools",)),
        ("vllm", {"args": TOOLS, "ready": {"require": []}}, "require", ()),
        ("vllm", {"args": {"structured-outputs-config.backend": "xgrammar"}}, "require", ("schema",)),
        ("sglang", {"args": {"grammar-backend": "none"}}, "require", ()),
        ("vllm", {"args": {"default-chat-template-kwargs": {"enable_thinking": False}}}, "thinking", "off"),
        ("vllm", {"args": {"default-chat-template-kwargs": '{"thinking": true}'}}, "thinking", "on"),
        ("vllm", {"args": {"default-chat-template-kwargs.thinking": False}}, "thinking", "off"),
        ("sglang", {"env": {"SGLANG_DEFAULT_THINKING": "true"}}, "thinking", "on"),
        ("sglang", {"decode": {"gpus": [0], "env": {"SGLANG_DEFAULT_THINKING": "1"}}}, "thinking", "on"),
        ("llamacpp", {"args": {"-rea": "off"}}, "thinking", "off"),
        ("llamacpp", {"args": {"reasoning": "on"}, "ready": {"thinking": "off"}}, "thinking", "off"),
        ("llamacpp", {"args": {"reasoning-budget": "0"}}, "thinking", "off"),
        ("llamacpp", {"args": {"reasoning-budget": "200"}}, "server_reasoning_budget", 200),
        ("llamacpp", {"args": {"reasoning-budget": "-1"}}, "server_reasoning_budget", None),
        ("llamacpp", {"args": {"reasoning-format": "none"}}, "inline_reasoning", True),
        ("vllm", {"args": {"reasoning-parser": "minimax_m2_append_think"}}, "inline_reasoning", True),
        ("llamacpp", {"args": {"embeddings": True}}, "task", "embed"),
        ("llamacpp", {"args": {"embeddings": True, "pooling": "rank"}}, "task", "rerank"),
        ("vllm", {"ready": {"sampling": {"stop": None}}}, "sampling", {"stop": None}),
    ],
)
def test_what_a_recipe_implies(engine, keys, name, value):
    recipe = Recipe(version=1, engine=engine, model="owner/name", **keys)
    assert getattr(expectations_for(recipe, "served"), name) == value


@pytest.mark.parametrize(
    "keys",
    [
        {"budget": "lots"},
        {"sampling": {"stream": True}},
        {"schemas": [{"json_schema": {"type": "thing"}}]},
        {"questions": [{"ask": "Why?", "expect": " "}]},
    ],
)
def test_a_bad_ready_section_is_refused_before_any_load(keys):
    with pytest.raises(ValidationError):
        Ready(**keys)
