"""Checks the `chat` example against PyTorch: on the real model, and on small random ones of the rest of its family.

First: cargo build --release --features hub --example chat
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from check_pretrained import run, verdict
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TURNS = ["What is the capital of France?", "Écris « crème brûlée » 3 times, with 東京 🙂.", "Tell me a story."]
TOKENS = 32
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"head_dim": 32, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3}}),
    ("llama", {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("mistral", {}),
    ("qwen2", {"tie_word_embeddings": True}),
]


def conversation(model: Any, tokenizer: Any) -> list[list[int]]:
    """The greedy tokens of each reply."""
    messages, replies = [], []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        batch = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        replies.append(ids[0, batch["input_ids"].shape[1] :].tolist())
        messages.append({"role": "assistant", "content": tokenizer.decode(replies[-1], skip_special_tokens=True)})
    return replies


def check(command: list[str], expected: list[list[int]], what: str) -> bool:
    lines = run(*command, "--dtype", "f32", "--tokens", str(TOKENS), "--ids", *TURNS).splitlines()
    found = [[int(token) for token in line.split()] for line in lines]
    return verdict(found == expected, f"{what}: the same {sum(map(len, expected))} greedy tokens in {len(TURNS)} turns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/examples/chat", help="the built example")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--gguf", help="also check this file, which bench/to_gguf.py made of the model")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    chat = [options.program, "--device", options.device, "--model"]

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    expected = conversation(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), tokenizer)
    verdicts = [check([*chat, model], expected, model) for model in (options.model, options.gguf) if model]
    text = "".join(tokenizer.decode(reply, skip_special_tokens=True) + "\n" for reply in expected)
    verdicts.append(verdict(run(*chat, options.model, "--tokens", str(TOKENS), *TURNS) == text, "the same text"))

    torch.manual_seed(0)
    for family, settings in VARIANTS:
        words = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **words, **SMALL, **HEADS, **settings))
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.data.normal_(0.0 if name.endswith("bias") else 1.0, 0.3)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, max_shard_size="1MB")
            tokenizer.save_pretrained(folder)
            assert Path(folder, "model.safetensors.index.json").exists()
            what = f"{family} in shards, with {', '.join(settings) or 'its defaults'}"
            verdicts.append(check([*chat, folder], conversation(model.eval(), tokenizer), what))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
