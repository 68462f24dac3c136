"""Trains the `pretrain` example beside PyTorch under autocast, from the same weights and batches.

Every step's loss must be within 1% of PyTorch's, and the steps 1.5 times as fast. Run it with a Python that has torch and
transformers. Arguments that it does not know go to the example, such as `--optimizer muon` or `--width 256`.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runner
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

GOLDEN = 0x9E3779B97F4A7C15
TOLERANCE, SPEED = 0.01, 1.5


def training_batch(train: Tensor, context: int, numbers: range, seed: int) -> Tensor:
    """The pieces that examples/pretrain/corpus.rs cuts, each with the token after it."""
    first = seed << 32 | seed >> 32
    starts = [(first + number) * GOLDEN % 2**64 * (len(train) - context) >> 64 for number in numbers]
    return torch.stack([train[start : start + context + 1] for start in starts])


def rate_at(step: int, steps: int, peak: float) -> float:
    warm_up = steps // 20
    if step < warm_up:
        return peak * step / warm_up
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up)))


def optimizers_of(model: nn.Module, settings: dict[str, str]) -> list[torch.optim.Optimizer]:
    decay, named = float(settings["weight-decay"]), list(model.named_parameters())
    by_muon = {key: x for key, x in named if settings["optimizer"] == "muon" and ".h." in key and x.ndim == 2}
    matrices, vectors = ([x for key, x in named if key not in by_muon and x.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    if not by_muon:
        return [adamw]
    return [adamw, torch.optim.Muon(by_muon.values(), weight_decay=decay, adjust_lr_fn="match_rms_adamw")]


def torch_side(model: nn.Module, tokens: Tensor, settings: dict[str, str], count: int) -> tuple[Tensor, float]:
    """The losses of the first steps, and the tokens a second."""
    context, batch, passes, steps, seed = (
        int(settings[k]) for k in ("context", "batch", "accumulate", "steps", "seed")
    )
    train = tokens[: -max(len(tokens) // 10, context + 1)]
    optimizers, losses = optimizers_of(model.train(), settings), torch.zeros(count)
    start = time.perf_counter()
    for step in range(count):
        for pieces in training_batch(train, context, range(step * batch, (step + 1) * batch), seed).chunk(passes):
            with torch.autocast("cpu", torch.bfloat16, enabled=settings["dtype"] == "bf16"):
                logits = model(pieces[:, :-1], use_cache=False).logits
                loss = F.cross_entropy(logits.flatten(0, 1), pieces[:, 1:].flatten()) / passes
            loss.backward()
            losses[step] += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), float(settings["clip"]) or math.inf)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate_at(step, steps, float(settings["rate"]))
            optimizer.step()
        model.zero_grad()
    return losses, count * batch * context / (time.perf_counter() - start)


def built() -> Path:
    target, manifest = runner.CACHE / "pretrain" / "target", runner.HERE.parent / "Cargo.toml"
    places = ["--manifest-path", str(manifest), "--target-dir", str(target)]
    runner.output(["cargo", "build", "--release", "-q", "--example", "pretrain", *places])
    return target / "release" / "examples" / "pretrain"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path, help="a text in UTF-8")
    parser.add_argument("--binary", type=Path, help="a release build of the example, in place of a new one")
    parser.add_argument("--stop-at", type=int, default=200, help="the steps to compare")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [str(options.binary or built()), str(options.text), "--checkpoint", folder, "--length", "0"]
        runner.output([*command, *flags, "--stop-at", "0"])
        # Transformers spells `gelu_new` out in several ops. This is the same function as one.
        model = AutoModelForCausalLM.from_pretrained(folder, activation_function="gelu_pytorch_tanh")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        resumed = [*command, "--resume", "--stop-at", str(options.stop_at)]
        report = subprocess.run(resumed, check=True, capture_output=True, encoding="utf-8").stderr
        with safe_open(Path(folder, "run.safetensors"), "pt") as state:
            ours = state.get_tensor("losses").clone()
            settings = dict(flag[2:].split("=", 1) for flag in state.metadata()["settings"].splitlines())
        tokens = tokenizer(options.text.read_bytes().decode(), add_special_tokens=False, return_tensors="pt").input_ids[
            0
        ]
        theirs, their_speed = torch_side(model, tokens, settings, len(ours))

    our_speed = float(re.findall(r"(\d+) tokens a second", report)[-1])
    errors, ratio = (ours / theirs - 1).abs(), our_speed / their_speed
    print("| Step | Our loss | PyTorch's |\n|--:|--:|--:|")
    for step in torch.linspace(0, len(ours) - 1, 5).long().unique():
        print(f"| {step + 1} | {ours[step]:.4f} | {theirs[step]:.4f} |")
    print(
        f"\nThe losses differ by {errors.mean():.2%} on average, and by {errors.max():.2%} at step {errors.argmax() + 1}."
    )
    print(f"{our_speed:.0f} tokens a second against {their_speed:.0f}: {ratio:.2f} times PyTorch's speed.")
    sys.exit(not (errors.max() <= TOLERANCE and ratio >= SPEED))


if __name__ == "__main__":
    main()
