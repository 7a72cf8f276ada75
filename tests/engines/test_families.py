import pytest

from orchestrator.engines import ENGINES
from orchestrator.engines.families import FAMILIES, family_of


@pytest.mark.parametrize(
    ("name", "engine", "usual"),
    [
        ("Qwen/Qwen3.5-122B-A10B-FP8", "vllm", ("qwen3", "qwen3_coder")),
        ("Qwen/Qwen3-32B", "vllm", ("qwen3", "hermes")),
        ("Qwen/Qwen3-Coder-Next", "vllm", ("", "qwen3_coder")),
        ("Qwen/Qwen3-4B-Instruct-2507", "sglang", ("", "qwen")),
        ("Qwen/Qwen3-4B-Thinking-2507", "sglang", ("qwen3-thinking", "qwen")),
        ("deepseek-ai/DeepSeek-R1-0528", "vllm", ("deepseek_r1", "deepseek_v3")),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "vllm", ("deepseek_r1", "")),
        ("/models/deepseek_v3.2", "sglang", ("deepseek-v3", "deepseekv32")),
        ("moonshotai/Kimi-K2-Instruct", "vllm", ("", "kimi_k2")),
        ("zai-org/GLM-4.7-Flash", "vllm", ("glm45", "glm47")),
        ("ByteDance-Seed/Seed-OSS-36B-Instruct", "vllm", ("seed_oss", "seed_oss")),
        ("ByteDance-Seed/Seed-OSS-36B-Instruct", "sglang", ("", "")),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "vllm", ("deepseek_v41", "deepseek_v41")),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "sglang", ("deepseek-v41", "deepseekv41")),
        ("moonshotai/Kimi-K3", "vllm", ("kimi_k3", "kimi_k3")),
        ("stepfun-ai/Step-3.7-Flash-FP8", "vllm", ("step3p5", "step3p5")),
        ("tencent/Hy3-preview", "sglang", ("hunyuan", "hunyuan")),
        ("/models/K2-Horizon-7B", "vllm", ("k2_horizon", "k2_horizon")),
        ("thinkingmachines/Inkling-Small-NVFP4", "vllm", ("inkling", "inkling")),
        ("XiaomiMiMo/MiMo-V2-Flash", "vllm", ("mimo", "mimo")),
        ("poolside/Laguna-S-2.1", "vllm", ("poolside_v1", "poolside_v1")),
        ("CohereLabs/command-a-plus-05-2026-bf16", "vllm", ("cohere_command4", "cohere_command4")),
        ("Qwen/QwQ-32B", "vllm", ("deepseek_r1", "hermes")),
        ("/runs/checkpoint-step-3000", "vllm", ("", "")),
        ("qwen3-fans/Llama-3.3-70B", "vllm", ("", "")),
    ],
)
def test_the_usual_parsers(name, engine, usual):
    found = (family_of(name).parsers(kind, engine) for kind in ("reasoning", "tools"))
    assert tuple("".join(names[:1]) for names in found) == usual


def test_of_kimis_later_models_only_the_one_for_code_cannot_stop_thinking():
    assert [family_of(f"moonshotai/Kimi-{name}").thinks for name in ("K2.6", "K2.7-Code")] == ["usually", "always"]


def test_parsers_are_keyed_by_the_engines_that_take_them():
    named = {engine for family in FAMILIES for engine in (*family.reasoning, *family.tools)}
    assert named == {name for name, engine in ENGINES.items() if engine.takes_parsers}
