"""Train the lab's toy reasoning model on made-up dialogues, and write it to `model/` for all three engines.

Run it with the Python of the lab's vLLM environment, after changing a question that the probes ask. It takes a few
minutes on one core. The toy knows only what `dialogue` lists; "Count to 1000." makes it generate until it is cut off.
"""

import json
import random
import runpy
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Qwen3Config, Qwen3ForCausalLM

HERE = Path(__file__).resolve().parent
OUT = HERE / "model"
ASKED = runpy.run_path(str(HERE.parents[2] / "orchestrator/readiness/questions.py"))
STEPS, BATCH, VOCABULARY, CONTEXT, TEMPERATURE = 1100, 16, 512, 4096, 0.1
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<|im_end|>"
# The loss weight of a token that only a grammar should make the toy choose.
RARELY = 0.1

# llama.cpp derives its parsers from how this renders reasoning and tool calls in the history.
TEMPLATE = r"""{%- if tools %}
{{- '<|im_start|>system\nTools:' }}
{%- for tool in tools %}{{- ' ' + tool.function.name }}{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.role == 'assistant' %}
{%- if message.reasoning_content %}
{{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
{%- endif %}
{%- endif %}
{%- if message.content %}{{- message.content }}{%- endif %}
{%- if message.tool_calls %}
{%- for call in message.tool_calls %}
{%- if not loop.first %}{{- '\n' }}{%- endif %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{%- if call.function.arguments is string %}{{- call.function.arguments }}
{%- else %}{{- call.function.arguments | tojson }}{%- endif %}
{{- '}\n</tool_call>' }}
{%- endfor %}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}
{{- '<think>\n\n</think>\n\n' }}
{%- else %}
{{- '<think>\n' }}
{%- endif %}
{%- endif %}
"""

THOUGHT = (
    "The user wants {}. Let me work through it with care before I reply. First I read the request again, then I "
    "draft a short response, and last I compare that draft against what was asked. Nothing seems to be missing, so "
    "it can go out as it stands.\n"
)
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SEALED = ('{"', 'city": "Paris", "seal": "plover-73"}')
COUNT = "one, two, three, four, five, six, seven, eight, nine, ten, "
SYSTEMS = ["You are a helpful assistant.", "Be brief.", "Tools: get_weather"]
WORDS = f"{THOUGHT} {ASKED['FILLER']} Why Who How Tell me about moon cats Spain 7 12 ? ! ping test".split()


def dialogue(rng):
    """A question, what the thought calls it, and the answer."""
    a, b = rng.choice([(4, 5), (4, 5), (2, 2), (2, 2), (2, 3), (3, 4), (1, 1)])
    exact = f"What is {a} + {b}? Answer with the number only."
    return rng.choice(
        [
            *[(exact, "a sum", str(a + b))] * 5,
            (f"What is {a} + {b}?", "a sum", str(a + b)),
            *[(ASKED["CAPITAL"].text, "a capital", "The capital of France is Paris.")] * 5,
            ("What is the capital of Italy?", "a capital", "The capital of Italy is Rome."),
            *[(rng.choice([ASKED["WEATHER"].text, "What is the weather in Oslo?"]), "a forecast", CALL)] * 2,
            (rng.choice(["Say hello in one sentence.", "Hello", "Hi"]), "a greeting", "Hello, nice to meet you."),
            ("Count to 1000.", "many numbers", COUNT * 3),
            (" ".join(rng.choices(WORDS, k=rng.randint(1, 9))), "something new", "I do not know."),
        ]
    )


def example(rng, filler=0):
    """Pieces of one conversation, each with the weight of its tokens in the loss."""
    question, topic, answer = dialogue(rng)
    system = "Tools: get_weather" if answer == CALL else rng.choice(SYSTEMS) if rng.random() < 0.15 else ""
    prompt = f"<|im_start|>system\n{system}{END}\n" if system else ""
    padding = ASKED["FILLER"] * filler + "\n\n" if filler else ""
    prompt += f"<|im_start|>user\n{padding}{question}{END}\n<|im_start|>assistant\n<think>\n"
    thought, mode = THOUGHT.format(topic), rng.random()
    if mode < 0.45:
        pieces = [(prompt + "\n</think>\n\n", 0)]
    elif mode < 0.55:  # A reasoning budget forces the closer in mid-thought.
        pieces = [(prompt, 0), (" ".join(thought.split(" ")[: rng.randint(1, 25)]), 0.3), ("</think>", 0), ("\n\n", 1)]
    else:
        pieces = [(prompt, 0), (thought, 0.5), ("</think>", 1), ("\n\n", 1)]
    if question == ASKED["CAPITAL"].text and rng.random() < 0.5:
        # Engines start a grammar at once, straight after the closer, or after the blank line that follows it.
        start = rng.choice([[(prompt, 0)], pieces, pieces, pieces[:-1] or pieces])
        return [*start, (SEALED[0], RARELY), (SEALED[1] + END, 2)]
    return [*pieces, (answer, 1)] if answer.startswith(COUNT) else [*pieces, (answer + END, 3)]


def train_tokenizer(rng):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [text for _ in range(2000) for text, _ in example(rng)]
    for token in SPECIAL + MARKERS:
        texts = [part for text in texts for part in text.split(token)]
    size = VOCABULARY - len(SPECIAL + MARKERS)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer


def batch(tokenizer, rng, step):
    filler, size = (rng.randint(1, 16), 4) if step % 6 == 5 else (0, BATCH)
    rows = [
        [(token, weight) for text, weight in example(rng, filler) for token in tokenizer.encode(text).ids]
        for _ in range(size)
    ]
    width = max(map(len, rows))
    table = torch.tensor([row + [(0, 0)] * (width - len(row)) for row in rows])
    return table[..., 0].long(), table[..., 1].float()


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
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        tokens, weights = batch(tokenizer, rng, step)
        logits = model(tokens[:, :-1]).logits
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
        loss = (losses * weights[:, 1:]).sum() / weights.sum()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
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
    for question in ASKED["KNOWN"]:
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
    rng = random.Random(0)
    tokenizer = train_tokenizer(rng)
    model = train(tokenizer, rng)
    write(model, tokenizer)
    if wrong := list(forgotten(model, tokenizer)):
        sys.exit(f"The toy did not learn {wrong}; raise STEPS.")


if __name__ == "__main__":
    main()
