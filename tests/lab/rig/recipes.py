"""Recipes that serve the toy model on the lab's images."""

from . import engines

MODEL = "/srv/models/toy"


def _vllm(nodes):
    args = {"tensor-parallel-size": nodes, "gpu-memory-utilization": 0.8, **engines.VLLM_ARGS}
    args |= {"reasoning-parser": "qwen3", "enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    return {"engine": "vllm", "container": {"image": "lab/vllm"}, "args": args}


def _sglang(nodes):
    args = {"tp-size": nodes, "mem-fraction-static": 0.8, **engines.SGLANG_ARGS}
    args |= {"reasoning-parser": "qwen3", "tool-call-parser": "qwen"}
    env = engines.SGLANG_TWO_RANKS_ENV if nodes == 2 else {}
    return {"engine": "sglang", "container": {"image": "lab/sglang"}, "args": args, "env": env}


def _fast(nodes):
    # The toy has too few heads to split further, and pre-flight knows it.
    args = {"tensor-parallel-size": nodes} if nodes <= 2 else {"pipeline-parallel-size": nodes}
    args |= {"gpu-memory-utilization": 0.8, "reasoning-parser": "qwen3"}
    return {"engine": "vllm", "container": {"image": "lab/fast"}, "args": args}


def _llamacpp():
    container = {"image": "lab/llamacpp"}
    return {"engine": "llamacpp", "model": f"{MODEL}/toy.gguf", "container": container, "args": engines.LLAMACPP_ARGS}


def recipe(kind, nodes):
    count = nodes if isinstance(nodes, int) else len(nodes)
    kinds = {
        "vllm-ray": {**_vllm(count), "ray": {"object_store": "256MiB"}},
        "vllm": _vllm(count),
        "sglang": _sglang(count),
        "llamacpp": _llamacpp(),
        "fast": _fast(count),
    }
    return {"version": 1, "model": MODEL, "nodes": nodes, "port": 8000, "ready": {"timeout": "10m"}, **kinds[kind]}


def merged(base, overrides):
    """Maps merge at every depth, and None removes a key."""
    result = dict(base)
    for key, value in overrides.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result
