"""What a model's `config.json` says about how it splits over GPUs and how much KV cache it takes. No I/O."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]
# Designs name their limit differently, and an engine refuses a context beyond the least.
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "seq_len",
    "max_sequence_length",
    "max_seq_length",
)


def text_config(config: Config) -> Config:
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((part for part in nested if isinstance(part, dict)), config)


def count(config: Config, key: str) -> int:
    """Of the language model; 0 where that is missing or is no whole number."""
    value = text_config(config).get(key)
    return value if isinstance(value, int) and value > 0 else 0


def odd_heads(config: Config, ways: int) -> str:
    """Words for the heads that do not split so many ways, or nothing if all do."""
    heads = count(config, "num_attention_heads")
    kv_heads = 0 if count(config, "kv_lora_rank") else count(config, "num_key_value_heads")
    if heads % ways:
        return f"{heads} attention heads"
    return f"{kv_heads} key-value heads" if kv_heads % ways and ways % kv_heads else ""


def odd_experts(config: Config, ways: int) -> str:
    """Words for experts that so many ranks cannot share in whole quantised blocks, or nothing."""
    quantization = config.get("quantization_config")
    blocks = quantization.get("weight_block_size") if isinstance(quantization, dict) else None
    block = blocks[0] if isinstance(blocks, list) and blocks and isinstance(blocks[0], int) else 0
    width = count(config, "moe_intermediate_size")
    if block and ways > 1 and width % (ways * block):
        return f"Its experts are {width} wide, which {ways} ranks cannot share in whole blocks of {block}."
    return ""


def context_length(config: Config, written: object = None) -> int:
    """`written` is a flag's value, such as `128K`; without one, the model's own. 0 where it is no number."""
    if written is None:
        return min(filter(None, (count(config, key) for key in _CONTEXT_KEYS)), default=0)
    match = re.fullmatch(r"([0-9]{1,10})([kKmM]?)", str(written))
    return int(match[1]) * {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]] if match else 0


def kv_bytes_per_token(config: Config, tensor_parallel: int = 1, dtype: object = "auto") -> int:
    """On each GPU of a tensor-parallel group. It counts only full attention, and is 0 for an unknown design.

    A GPU holds at least one whole KV head. An MLA model has in effect just one, so every GPU holds all of its cache.
    """
    heads = count(config, "num_attention_heads") or 1
    own_heads = max((count(config, "num_key_value_heads") or heads) // tensor_parallel, 1)
    width = 2 * own_heads * (count(config, "head_dim") or count(config, "hidden_size") // heads)
    if latent := count(config, "kv_lora_rank"):
        width = latent + count(config, "qk_rope_head_dim")
    return _full_attention_layers(config) * width * (2 if dtype in ("auto", "bfloat16", "float16") else 1)


def _full_attention_layers(config: Config) -> int:
    text = text_config(config)
    if isinstance(kinds := text.get("layer_types"), list):
        return kinds.count("full_attention")
    mixed = any(re.search("hybrid|linear|mamba|compress|sliding_window$", key) and text[key] for key in text)
    if mixed and not text.get("full_attention_interval") and text.get("use_sliding_window") is not False:
        return 0
    return count(config, "num_hidden_layers") // (count(config, "full_attention_interval") or 1)
