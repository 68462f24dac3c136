"""Checks the `embed` and `generate` examples against PyTorch, on the real models.

First: cargo build --release --features hub --example embed --example generate
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

SENTENCES = [
    "A cat is asleep on the sofa.",
    "Yes",
    "",
    "Crème brûlée costs €7,50 in Zürich; 東京 is far away 🙂.",
    "The quarterly report, which nobody had read, said that margins were shrinking in every region but one.",
    "This sentence is long enough to be cut short. " * 40,
]
PROMPTS = ["The lighthouse keeper opened the door and", "In 1969, the café's naïve owner\nwrote:", "A"]
TOKENS = 32
# The largest difference from PyTorch's f32 in any element of a unit vector.
TOLERANCES = {"f32": 1e-4, "f64": 1e-4, "f16": 2e-3, "bf16": 1e-2}


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def verdict(passed: bool, what: str) -> bool:
    print(f"{'ok' if passed else 'FAILED'}: {what}", flush=True)
    return passed


def check_embed(program: Path, name: str) -> list[bool]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states, kept = AutoModel.from_pretrained(name)(**batch).last_hidden_state, batch["attention_mask"].unsqueeze(-1)
    expected = torch.nn.functional.normalize((states * kept).sum(1) / kept.sum(1))
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "embeddings.safetensors"
        for dtype, tolerance in TOLERANCES.items():
            run(program, "--model", name, "--dtype", dtype, "--batch", "4", "--output", path, *SENTENCES)
            error = (load_file(path)["embeddings"].float() - expected).abs().max().item()
            verdicts.append(verdict(error <= tolerance, f"embed in {dtype} is off by {error:.1e}, within {tolerance}"))
    return verdicts


def check_generate(program: Path, name: str) -> list[bool]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    verdicts = []
    for prompt in PROMPTS:
        batch = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        expected = ids[0, batch["input_ids"].shape[1] :].tolist()
        command = [str(program), "--model", name, "--tokens", str(TOKENS), prompt]
        found = [int(token) for token in run(*command, "--ids").split()]
        verdicts.append(verdict(found == expected, f"the same {len(expected)} greedy tokens after {prompt!r}"))
        text = prompt + tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        verdicts.append(verdict(run(*command) == text + "\n", "the same streamed text"))
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="target/release/examples", help="the built examples' folder")
    parser.add_argument("--bert", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--gpt2", default="distilbert/distilgpt2", help="a name or a folder")
    options = parser.parse_args()
    with torch.inference_mode():
        verdicts = check_embed(options.programs / "embed", options.bert)
        verdicts += check_generate(options.programs / "generate", options.gpt2)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
