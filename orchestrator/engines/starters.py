"""What a first recipe for each engine starts from. The images are those that owners publish; we have run none."""

from collections.abc import Mapping
from typing import NamedTuple

Reasoned = Mapping[str, tuple[str | bool, str]]
"""Flags, each with its value and the reason for it."""


class Starter(NamedTuple):
    spark_image: str
    other_image: str
    context_flag: str
    always: Reasoned = {}
    for_hybrids: Reasoned = {}
    """For models with Mamba or linear-attention layers."""
    by_model_type: Mapping[str, Reasoned] = {}


STARTERS = {
    "vllm": Starter(
        "eugr/spark-vllm:latest",
        "vllm/vllm-openai:latest",
        "max-model-len",
        for_hybrids={
            "max-num-batched-tokens": ("8192", "a hybrid model's cache block can exceed the default"),
            "max-num-seqs": ("32", "a guess: each request holds a block of state, and the default may not fit"),
        },
        by_model_type={
            "deepseek_v4": {
                "kv-cache-dtype": ("fp8", "as in owners' recipes for this architecture"),
                "block-size": ("256", "likewise"),
            }
        },
    ),
    "sglang": Starter("scitrera/dgx-spark-sglang:latest", "lmsysorg/sglang:latest", "context-length"),
    "llamacpp": Starter(
        "ghcr.io/ggml-org/llama.cpp:server-cuda13",
        "ghcr.io/ggml-org/llama.cpp:server-cuda",
        "ctx-size",
        always={
            "n-gpu-layers": ("999", "every layer on the GPU"),
            "jinja": (True, "the model's own template, from which tool calls and thoughts are parsed"),
        },
    ),
}
FOR_WEIGHTS = {"transformers": "vllm", "gguf": "llamacpp"}
"""The engine for each format, where none is asked for."""
