"""Whether a model splits over the ranks and fits their memory, from its config and its size. No I/O."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.config.spec import Spec
from orchestrator.engines.flags import Args
from orchestrator.findings import Finding
from orchestrator.nodes.facts import Facts
from orchestrator.planning.plan import Rank
from orchestrator.preflight.found import error, unknown, warning
from orchestrator.text import gib

Config = Mapping[str, Any]
_OFFLOADS = re.compile("offload|mmap|override-tensor|^-ot$|cpu-moe|^-n?cmoe$|^rpc$|lazy|^kt-", re.IGNORECASE)


def _text_config(config: Config) -> Config:
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((part for part in nested if isinstance(part, dict)), config)


def _count(config: Config, key: str) -> int:
    value = config.get(key)
    return value if isinstance(value, int) and value > 0 else 0


def _overridden(args: Args) -> bool:
    return any(key.startswith(("hf-overrides", "json-model-override-args", "hf-config-path")) for key in args)


def split(spec: Spec, args: Args, config: Config) -> Iterator[Finding]:
    flags, text = spec.recipe.server.flags, _text_config(config)
    size = flags.tensor_parallel_size(args)
    replicas = math.prod(flags.count(args, name) or 1 for name, switch in flags.folded_by.items() if args.get(switch))
    attention = max(size // replicas, 1)
    heads = _count(text, "num_attention_heads")
    kv_heads = 0 if text.get("kv_lora_rank") else _count(text, "num_key_value_heads")
    odd = f"{heads} attention heads" if heads % attention else ""
    if not odd and kv_heads % attention and attention % kv_heads:
        odd = f"{kv_heads} key-value heads"
    if odd:
        # Some patches pad the heads, and so does SGLang on a CPU.
        may_pad = _is_modified(spec) or _overridden(args) or args.get("device") == "cpu"
        message = f"{spec.recipe.model} has {odd}, which do not split {attention} ways."
        fix = "Use a tensor-parallel size that divides them"
        fix += f", or split by layers with `{flags.sizes[1]}`." if flags.sizes[1:] else "."
        yield (warning if may_pad else error)("model_not_divisible", "", message, fix)
    quantization = config.get("quantization_config")
    blocks = quantization.get("weight_block_size") if isinstance(quantization, dict) else None
    block = blocks[0] if isinstance(blocks, list) and blocks and isinstance(blocks[0], int) else 0
    by_expert = flags.value(args, "enable-expert-parallel") or flags.count(args, "ep-size") > 1
    width = _count(text, "moe_intermediate_size")
    if (
        flags.by_expert
        and block
        and size > 1
        and width % (size * block)
        and not by_expert
        and not args.get("moe-a2a-backend")
    ):
        message = f"Its experts are {width} wide, which {size} ranks cannot share in whole blocks of {block}."
        flag = flags.by_expert.format(size=size)
        yield warning("model_not_divisible", "", message, f"Unless the image pads them, add `{flag}`.")


def _is_modified(spec: Spec) -> bool:
    return bool(spec.mods or spec.patches or spec.recipe.before)


def least_share(spec: Spec, args: Args, config: Config) -> float:
    """The smallest part of the files' size that could end up in GPU memory."""
    flags, memory = spec.recipe.server.flags, spec.recipe.server.memory
    switched_on = [key for key, value in (*args.items(), *spec.recipe.env.items()) if value not in (False, "0", "")]
    if any(_OFFLOADS.search(key) and "no-" not in key for key in switched_on) or _overridden(args):
        return 0
    if not memory.flag:
        # Unless told to put every layer on the GPU, it may leave what does not fit on disk.
        every = flags.value(args, memory.layers_flag) == "all" or flags.count(args, memory.layers_flag) >= 99
        return 0.5 if every else 0
    # A vision tower or a draft head may stay on disk.
    share = 0.5 if _is_modified(spec) else 0.9
    if "float32" in (config.get("dtype"), config.get("torch_dtype")):
        share /= 2
    if "quantization_config" not in config and (flags.value(args, "quantization") or args.get("torchao-config")):
        share /= 4
    return share


def _room(rank: Rank, facts: Facts, staying: int, args: Args) -> tuple[float, float]:
    """What the rank's GPUs hold once eviction is done, and how much of that the engine lets itself use."""
    if facts.unified_memory:
        total = facts.memory.get("MemTotal", 0)
    else:
        gpus = [gpu for gpu in facts.gpus or () if gpu.index in rank.gpus]
        total = sum(gpu.memory_total or 0 for gpu in gpus)
        # What stays may be on the node's other GPUs.
        staying = staying if len(gpus) == len(facts.gpus or ()) else 0
    capped = rank.memory_fraction and not any(key.startswith("kv-cache-memory") for key in args)
    return total - staying, min(total - staying, total * (rank.memory_fraction or 1) if capped else total)


def fit(
    spec: Spec,
    args: Args,
    ranks: Sequence[Rank],
    facts: Mapping[str, Facts],
    staying: Mapping[str, int],
    *,
    config: Config,
    size: int,
) -> Iterator[Finding]:
    """`ranks` are those of one server, and `size` is that of the weights."""
    engine, memory = spec.recipe.server, spec.recipe.server.memory
    rooms = [_room(rank, facts[rank.node], staying.get(rank.node, 0), args) for rank in ranks]
    there, allowed = (sum(room[index] for room in rooms) for index in (0, 1))
    nodes = " and ".join(dict.fromkeys(rank.node for rank in ranks))
    if not all(facts[rank.node].memory.get("MemTotal") and facts[rank.node].gpus for rank in ranks):
        yield unknown("", "Whether the model fits", f"the memory of {nodes} could not be read")
    elif size > allowed:
        limit = f"{gib(allowed)} at this memory fraction" if allowed < there else gib(max(there, 0))
        message = f"The weights of {spec.recipe.model} are {gib(size)}, and the engine can have {limit} on {nodes}."
        fix = "Use more nodes or a smaller quantisation" + (", or raise the fraction." if size < there * 0.9 else ".")
        yield (error if size * least_share(spec, args, config) > allowed else warning)(
            "model_too_large", "", message, fix
        )
    elif memory.context_flag and not any(key.startswith("kv-cache-memory") for key in args):
        tokens = _context_length(args.get(memory.context_flag), _text_config(config))
        if (needed := tokens * kv_bytes_per_token(args, _text_config(config))) > allowed - size:
            message = f"One request of {tokens} tokens needs about {gib(needed)} of KV cache; "
            message += f"the weights leave {gib(allowed - size)}."
            yield warning(
                "kv_cache_too_small", "", message, f"Lower `{memory.context_flag}`, or raise `{memory.flag}`."
            )
    if memory.allowed_gap and min(rooms)[0] < (1 - memory.allowed_gap) * max(rooms)[0]:
        node = ranks[rooms.index(min(rooms))].node
        message = f"{gib(min(rooms)[0])} will be free, against {gib(max(rooms)[0])} elsewhere. "
        message += f"{engine} allows a gap of {memory.allowed_gap:.0%}."
        yield warning("memory_unbalanced", node, message, f"Stop what else runs on the GPU of {node}.")


def _context_length(written: object, text: Config) -> int:
    if written is None:
        return _count(text, "max_position_embeddings")
    match = re.fullmatch(r"([0-9]{1,10})([kKmM]?)", str(written))
    return int(match[1]) * {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]] if match else 0


def kv_bytes_per_token(args: Args, text: Config) -> int:
    """Counts only layers with full attention, and is 0 for a design that it does not know."""
    layers = _count(text, "num_hidden_layers") // (_count(text, "full_attention_interval") or 1)
    if isinstance(kinds := text.get("layer_types"), list):
        layers = kinds.count("full_attention")
    elif any(re.search("hybrid|linear|mamba|compress|sliding_window$", key) and text[key] for key in text):
        layers = layers if text.get("full_attention_interval") or text.get("use_sliding_window") is False else 0
    heads = _count(text, "num_attention_heads") or 1
    width = (
        2
        * (_count(text, "num_key_value_heads") or heads)
        * (_count(text, "head_dim") or _count(text, "hidden_size") // heads)
    )
    if latent := _count(text, "kv_lora_rank"):
        width = latent + _count(text, "qk_rope_head_dim")
    return layers * width * (2 if args.get("kv-cache-dtype", "auto") in ("auto", "bfloat16", "float16") else 1)
