"""What the product must know about engines' flags: their spellings, which it owns, and how many GPUs they need."""

from collections.abc import Mapping

from orchestrator.engines.base import FlagValue

Flags = Mapping[str, FlagValue]

_ALIASES: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm": {
        "tensor-parallel-size": ("-tp",),
        "pipeline-parallel-size": ("-pp",),
        "data-parallel-size": ("-dp",),
        "prefill-context-parallel-size": ("-pcp",),
        "decode-context-parallel-size": ("-dcp",),
        "enable-expert-parallel": ("-ep",),
        "quantization": ("-q",),
        "gpu-memory-utilization": ("device-memory-utilization",),
        "nnodes": ("-n",),
        "node-rank": ("-r",),
        "data-parallel-rank": ("-dpn",),
        "data-parallel-start-rank": ("-dpr",),
        "data-parallel-address": ("-dpa",),
        "data-parallel-rpc-port": ("-dpp",),
    },
    "sglang": {
        "tp-size": ("tensor-parallel-size", "tp"),
        "pp-size": ("pipeline-parallel-size", "pp"),
        "dp-size": ("data-parallel-size", "dp"),
        "ep-size": ("expert-parallel-size", "ep"),
        "model-path": ("model",),
        "dist-init-addr": ("nccl-init-addr",),
    },
    "llamacpp": {
        "model": ("-m",),
        "model-url": ("-mu",),
        "hf-repo": ("-hf", "-hfr"),
        "hf-file": ("-hff",),
        "hf-token": ("-hft",),
        "docker-repo": ("-dr",),
        "alias": ("-a",),
        "ctx-size": ("-c",),
        "n-gpu-layers": ("-ngl", "gpu-layers"),
        "flash-attn": ("-fa",),
        "parallel": ("-np",),
        "threads": ("-t",),
        "batch-size": ("-b",),
        "ubatch-size": ("-ub",),
        "cache-type-k": ("-ctk",),
        "cache-type-v": ("-ctv",),
        "reasoning": ("-rea",),
    },
}
_LONG_NAMES = {
    engine: {alias: name for name, aliases in flags.items() for alias in aliases} for engine, flags in _ALIASES.items()
}

_MODEL = "Use the recipe's `model`."
_RANKS = "Use the recipe's `nodes`; ranks and addresses come from the inventory."
_LISTEN = "Use the inventory's `listen`."
_KEY = "Name a secret in the inventory's `api_key`."
_TOKEN = "Use `secrets: [HF_TOKEN]`."
_GROUPS = "Use the recipe's `prefill` and `decode`."
_REVISION = "Use the recipe's `revision`."
_EVERYWHERE = {"host": _LISTEN, "port": "Use the recipe's `port`.", "api-key": _KEY}
_OWNED = {
    "vllm": _EVERYWHERE
    | {"model": _MODEL, "revision": _REVISION, "uds": _LISTEN, "hf-token": _TOKEN}
    | {"distributed-executor-backend": "Add `ray: true` for Ray, or leave it out for vLLM's own mode."}
    | dict.fromkeys(("nnodes", "node-rank", "master-addr", "master-port", "headless"), _RANKS)
    | {f"data-parallel-{name}": _RANKS for name in ("rank", "start-rank", "address", "rpc-port")},
    "sglang": _EVERYWHERE
    | {"model-path": _MODEL, "revision": _REVISION}
    | dict.fromkeys(("nnodes", "node-rank", "dist-init-addr"), _RANKS)
    | dict.fromkeys(("disaggregation-mode", "disaggregation-bootstrap-port"), _GROUPS),
    "llamacpp": _EVERYWHERE
    | {"api-key-file": _KEY, "hf-token": _TOKEN}
    | dict.fromkeys(("model", "model-url", "hf-repo", "hf-file", "docker-repo"), _MODEL),
    "router": _EVERYWHERE | dict.fromkeys(("pd-disaggregation", "prefill", "decode", "worker-urls"), _GROUPS),
}

_SIZES = {
    "vllm": ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "prefill-context-parallel-size"),
    "sglang": ("tp-size", "pp-size", "dp-size"),
    "llamacpp": (),
}


def flag_key(engine: str, written: str) -> str:
    """The key for a flag as someone wrote it: `--max_model_len` is `max-model-len`, and `ngl` is `-ngl`."""
    name, dot, field = written.partition(".")
    short = _LONG_NAMES.get(engine, {})
    if name.startswith("-") and not name.startswith("--"):
        is_long = name not in short and (engine == "sglang" or any(mark in name[1:] for mark in "-_"))
        if not is_long or engine == "llamacpp":
            return written
    name = name.lstrip("-").replace("_", "-")
    return ("-" + name if "-" + name in short else name) + dot + field


def long_name(engine: str, key: str) -> str:
    """One name for all of a flag's spellings, and for the abbreviations of those that the product reads."""
    name = _LONG_NAMES.get(engine, {}).get(key, key)
    if engine == "llamacpp" or name in _SIZES.get(engine, ()) or name in _OWNED[engine]:
        return name
    # argparse takes any unambiguous prefix. No real flag is a prefix of one of these.
    spellings = {known: known for known in (*_OWNED[engine], *_SIZES.get(engine, ()))}
    spellings |= {alias: known for alias, known in _LONG_NAMES.get(engine, {}).items() if known in spellings}
    meant = {known for spelling, known in spellings.items() if spelling.startswith(name)}
    return meant.pop() if len(meant) == 1 and len(name) > 1 and name[0] != "-" else name


def owned_fix(engine: str, key: str) -> str | None:
    """What to write instead, if the product sets this flag itself. `engine` may also be "router"."""
    return _OWNED[engine].get(long_name(engine, key.partition(".")[0]))


def find_flag(engine: str, args: Flags, name: str) -> str | None:
    """The key under which `args` sets this flag. The last wins, as it does on a command line."""
    return next((key for key in reversed(list(args)) if long_name(engine, key) == long_name(engine, name)), None)


def flag_value(engine: str, args: Flags, name: str) -> FlagValue | None:
    key = find_flag(engine, args, name)
    return None if key is None else args[key]


def size_flags(engine: str) -> tuple[str, ...]:
    """The flags whose product is the number of GPUs; tensor parallelism first."""
    return _SIZES[engine]


def is_count(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 7 and int(value) > 0


def _size(engine: str, args: Flags, name: str) -> int:
    value = flag_value(engine, args, name)
    return int(str(value)) if is_count(value) else 1


def tensor_parallel_size(engine: str, args: Flags) -> int:
    return _size(engine, args, _SIZES[engine][0]) if _SIZES[engine] else 1


def parallel_size(engine: str, args: Flags) -> int:
    """The GPUs that one server needs, over all its nodes."""
    total = 1
    for name in _SIZES[engine]:
        # With data-parallel attention, SGLang's replicas live inside the tensor-parallel group.
        if not (name == "dp-size" and args.get("enable-dp-attention")):
            total *= _size(engine, args, name)
    return total
