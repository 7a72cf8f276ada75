"""The flags that engines' errors call by their names in Python, as in `max_num_seqs`.

Such a name is no proof of a flag: most are fields of a model's config or a kernel's parameters. Flags whose value the
engine often overrides, such as `block-size`, are left out too, since setting them cures nothing.
"""

NAMED_FLAGS = (
    "async-scheduling",
    "attention-backend",
    "chat-template",
    "chunked-prefill-size",
    "context-length",
    "cpu-offload-gb",
    "cuda-graph-max-bs",
    "disable-cuda-graph",
    "disable-radix-cache",
    "dtype",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-lora",
    "enable-prefix-caching",
    "enforce-eager",
    "ep-size",
    "flash-attn",
    "gpu-memory-utilization",
    "kv-cache-dtype",
    "kv-cache-memory-bytes",
    "limit-mm-per-prompt",
    "linear-backend",
    "load-format",
    "mamba-cache-mode",
    "mamba-ssm-cache-dtype",
    "max-cudagraph-capture-size",
    "max-lora-rank",
    "max-loras",
    "max-mamba-cache-size",
    "max-model-len",
    "max-num-batched-tokens",
    "max-num-seqs",
    "max-running-requests",
    "max-total-tokens",
    "mem-fraction-static",
    "moe-backend",
    "moe-runner-backend",
    "pipeline-parallel-size",
    "quantization",
    "reasoning-parser",
    "speculative-algorithm",
    "speculative-config",
    "tensor-parallel-size",
    "tokenizer-mode",
    "tool-call-parser",
    "trust-remote-code",
)
VARIABLE_PREFIXES = ("VLLM", "SGLANG", "SGL", "LLAMA", "GGML", "FLASHINFER", "TRITON", "NCCL", "RAY", "HF", "TIKTOKEN")
"""A word in capitals that starts otherwise is taken for a variable only where it is given a value."""
NO_CURES = (
    "CUDA_LAUNCH_BLOCKING",
    "FLASHINFER_DISABLE_VERSION_CHECK",
    "NCCL_DEBUG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "RUST_BACKTRACE",
    "TORCH_LOGS",
    "TORCH_USE_CUDA_DSA",
    "TORCHDYNAMO_VERBOSE",
    "VLLM_LOGGING_LEVEL",
)
"""Errors suggest these whatever their cause, for more output or to silence a check."""
