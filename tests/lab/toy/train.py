"""Train the lab's toy reasoning model, and write it to `model/` for all three engines.

After changing what the probes ask, run `python -m tests.lab.toy.train` with the Python of the lab's vLLM environment.
It takes a few minutes on one core. The toy knows only what `dialogues.py` lists; "Count to 1000." and the long story
make it generate until it is cut off.
"""

import json
import math
import random
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import Qwen3Config, Qwen3ForCausalLM

from orchestrator.readiness.questions import KNOWN
from tests.lab.toy.dialogues import END, TEMPLATE, example, phrases

OUT = Path(__file__).resolve().parent / "model"
STEPS, BATCH, VOCABULARY, CONTEXT, TEMPERATURE = 1200, 16, 512, 4096, 0.1
SPECIAL = ["<|endoftext|>", "<|im_start|>", END]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Within this distance, the tokens of a sample stand only for themselves.
NEAR = 24


def train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    size = VOCABULARY - len(SPECIAL + MARKERS)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(phrases(), trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer


def encode(tokenizer, rng, pieces):
    """Each token with its weight, position and attention bias.

    A sample takes up the positions of the text that it stands for, and draws as much attention. So the toy learns
    prompts of thousands of tokens at the price of short ones.
    """
    row, position = [], 0
    for text, weight, stands_for in pieces:
        ids = tokenizer.encode(text).ids
        skipped = max(0, stands_for - len(ids))
        start, bias = position + rng.randint(0, skipped), math.log1p(skipped / max(1, len(ids)))
        row += [(token, weight, start + index, bias) for index, token in enumerate(ids)]
        position += len(ids) + skipped
    return torch.tensor(row)


def loss_of(model, rows):
    """The model's own forward pass, but with no padding, and with the last layer only where there is a loss."""
    tokens, _, positions, _ = torch.cat([row[:-1] for row in rows]).T
    targets, weights, _, _ = torch.cat([row[1:] for row in rows]).T
    sizes = [len(row) - 1 for row in rows]
    masks = []
    for row in rows:
        distance = row[:-1, 2, None] - row[:-1, 2]
        masks.append((row[:-1, 3] * (distance > NEAR)).masked_fill(distance < 0, -math.inf))
    body = model.model
    state = body.embed_tokens(tokens.long())
    cos, sin = (part[0, :, None] for part in body.rotary_emb(state, positions[None]))

    def heads(flat):
        return flat.unflatten(1, (-1, model.config.head_dim))

    def turned(vectors, at):
        low, high = vectors.chunk(2, -1)
        return vectors * cos[at] + torch.cat([-high, low], -1) * sin[at]

    for layer in body.layers:
        attention, normed, at = layer.self_attn, layer.input_layernorm(state), slice(None)
        keys, values = turned(attention.k_norm(heads(attention.k_proj(normed))), at), heads(attention.v_proj(normed))
        if layer is body.layers[-1]:
            at = weights > 0
            state, normed = state[at], normed[at]
            masks = [mask[kept] for mask, kept in zip(masks, at.split(sizes), strict=True)]
        queries = turned(attention.q_norm(heads(attention.q_proj(normed))), at)
        by_row = zip(queries.split(list(map(len, masks))), keys.split(sizes), values.split(sizes), masks, strict=True)
        mixed = [
            scaled_dot_product_attention(*(part.transpose(0, 1)[None] for part in parts), mask, enable_gqa=True)
            for *parts, mask in by_row
        ]
        state = state + attention.o_proj(torch.cat([one[0].transpose(0, 1) for one in mixed]).flatten(1))
        state = state + layer.mlp(layer.post_attention_layernorm(state))
    losses = cross_entropy(model.lm_head(body.norm(state)), targets[at].long(), reduction="none")
    return (losses * weights[at]).sum() / weights.sum()


@torch.no_grad()
def muon_step(momenta, rate):
    """Muon learns in far fewer steps than Adam. Torch's own computes in bfloat16, which most CPUs do slowly."""
    for matrix, momentum in momenta.items():
        update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
        tall = len(update) > len(update.T)
        update = (update.T if tall else update) / (update.norm() + 1e-12)
        for _ in range(5):
            gram = update @ update.T
            update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
        matrix.mul_(1 - 0.05 * rate).sub_(update.T if tall else update, alpha=rate)


def train(tokenizer, rng):
    config = Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=tokenizer.token_to_id(END),
        dtype="float32",
    )
    model = Qwen3ForCausalLM(config)
    momenta = {matrix: torch.zeros_like(matrix) for matrix in model.model.layers.parameters() if matrix.ndim == 2}
    adam = torch.optim.Adam([other for other in model.parameters() if other not in momenta], betas=(0.9, 0.98))
    recent = []
    for step in range(1, STEPS + 1):
        pace = min(step / 20, 1, 1.25 * (1 - step / STEPS) + 0.01)
        loss = loss_of(model, [encode(tokenizer, rng, example(rng)) for _ in range(BATCH)])
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.param_groups[0]["lr"] = 5e-3 * pace
        adam.step()
        muon_step(momenta, 0.012 * pace)
        recent.append(loss.item())
        if step % 50 == 0:
            print(f"step {step}: loss {sum(recent[-50:]) / 50:.4f}", flush=True)
    return model.eval()


def write_gguf(config, tokenizer, weights):
    writer = gguf.GGUFWriter(OUT / "toy.gguf", "qwen3")
    writer.add_name("toy")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_sampling_temp(TEMPERATURE)
    tokens = [tokenizer.id_to_token(index) for index in range(VOCABULARY)]
    kinds = dict.fromkeys(SPECIAL, gguf.TokenType.CONTROL) | dict.fromkeys(MARKERS, gguf.TokenType.USER_DEFINED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_bos_token_id(tokenizer.token_to_id(SPECIAL[0]))
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, tensor in weights.items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(model, tokenizer):
    OUT.mkdir(exist_ok=True)
    weights = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    save_file(weights, OUT / "model.safetensors", {"format": "pt"})
    (OUT / "model.safetensors").chmod(0o644)
    model.config.save_pretrained(OUT)
    tokenizer.save(str(OUT / "tokenizer.json"), pretty=False)
    (OUT / "chat_template.jinja").write_text(TEMPLATE)
    files = {
        "generation_config.json": {
            "do_sample": True,
            "temperature": TEMPERATURE,
            "eos_token_id": model.config.eos_token_id,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END,
            "pad_token": SPECIAL[0],
            "model_max_length": CONTEXT,
        },
    }
    for name, value in files.items():
        (OUT / name).write_text(json.dumps(value, indent=2) + "\n")
    write_gguf(model.config, tokenizer, weights)


def forgotten(model, tokenizer):
    """The probes' questions that the toy gets wrong, with thinking on or off."""
    for question in KNOWN:
        for closed in ("", "\n</think>\n\n"):
            prompt = f"<|im_start|>user\n{question.text}{END}\n<|im_start|>assistant\n<think>\n{closed}"
            ids = tokenizer.encode(prompt).ids
            output = model.generate(torch.tensor([ids]), max_new_tokens=200, do_sample=False)[0, len(ids) :]
            reply = tokenizer.decode(output.tolist())
            print(f"{len(output)} tokens: {reply!r}")
            if not question.answered_in(reply.rpartition("</think>")[2]):
                yield question.text


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rng = random.Random(0)
    tokenizer = train_tokenizer()
    model = train(tokenizer, rng)
    write(model, tokenizer)
    if wrong := list(forgotten(model, tokenizer)):
        sys.exit(f"The toy did not learn {wrong}; raise STEPS.")


if __name__ == "__main__":
    main()
