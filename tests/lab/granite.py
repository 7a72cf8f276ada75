"""A small real model that calls tools, and a chat template for it that is as strict as Qwen3.5's and Qwen3.8's."""

from contextlib import contextmanager
from pathlib import Path

from tests.lab.rig import engines, thinker
from tests.lab.rig.cache import cached, digest
from tests.lab.toy.serve import serving

MODEL = "ibm-granite/granite-4.0-350m"
GUARDED = Path(__file__).parent / "guarded.jinja"
HAS_BFLOAT16 = "bf16" in Path("/proc/cpuinfo").read_text()
"""A CPU without these instructions reads a prompt several times faster in float32."""
VLLM_ARGS = {
    "dtype": "bfloat16" if HAS_BFLOAT16 else "float32",
    "enable-auto-tool-choice": True,
    "tool-call-parser": "granite4",
    "enable-prompt-tokens-details": True,
}
VLLM_ENV = {"VLLM_CPU_KVCACHE_SPACE": "2" if HAS_BFLOAT16 else "4", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
"""Room for 70,000 tokens. The model was trained on 32,768, and Claude Code needs more."""


def weights():
    """Its folder, as the hub has it."""
    return cached("granite", digest(MODEL), lambda folder: engines.download(MODEL, folder))


@contextmanager
def served(engine, folder, *, context=32768, template=None, args=None, port=8000):
    """Serve it as `toy.serve.serving` does, on vLLM or llama.cpp, with its own template unless another is given."""
    if engine == "vllm":
        usual = VLLM_ARGS | {"max-model-len": context} | ({"chat-template": template} if template else {})
        model, env = weights(), VLLM_ENV
    else:
        (folder / "toy.gguf").symlink_to(thinker.small_weights(MODEL))
        usual = {"ctx-size": context, "override-kv": f"granite.context_length=int:{context}"}
        usual |= {"chat-template-file": template} if template else {}
        model, env = folder, thinker.preloading()
    with serving(engine, folder, usual | (args or {}), model=model, env=env, port=port) as server:
        yield server


def strict_on_vllm(folder, port=8000):
    """With the guarded template and the context that Claude Code needs. It is greedy and brief, to save time."""
    args = {"served-model-name": "/old", "override-generation-config": '{"max_new_tokens": 200, "temperature": 0}'}
    return served("vllm", folder, context=49152, template=GUARDED, args=args, port=port)
