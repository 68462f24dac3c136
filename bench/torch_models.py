"""PyTorch's side of the model benchmark. It mirrors product/src/models.rs."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from stopwatch import clock, microseconds
from torch import Tensor, nn

PROMPT = 8
NEW_TOKENS = 32

Meter = Callable[[str, Callable[[], object]], None]


def tokens(*shape: int) -> Tensor:
    return (1000 + torch.arange(torch.Size(shape).numel()) * 7919 % 20000).reshape(shape)


def inference(gpt2: str, bert: str) -> None:
    # Imported here, so that the training rows need only torch.
    from transformers import AutoModel, AutoModelForCausalLM, logging

    def generate(name: str, dtype: torch.dtype) -> None:
        model = AutoModelForCausalLM.from_pretrained(gpt2, dtype=dtype).eval()

        # A bare loop: `model.generate` does more for each token, which is not the model's time.
        def run() -> None:
            ids, cache = tokens(1, PROMPT), None
            for _ in range(NEW_TOKENS):
                output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                ids, cache = output.logits.argmax(-1), output.past_key_values

        with torch.inference_mode():
            print(f"{name}\t{microseconds(run, 1.0) / NEW_TOKENS:.3f}", flush=True)

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    generate("distilgpt2 f32", torch.float32)
    generate("distilgpt2 bf16", torch.bfloat16)

    encoder = AutoModel.from_pretrained(bert, add_pooling_layer=False).eval()
    batch, mask = tokens(16, 64), torch.ones(16, 64, dtype=torch.long)

    def embed() -> Tensor:
        states, kept = encoder(batch, attention_mask=mask).last_hidden_state, mask.unsqueeze(-1)
        return nn.functional.normalize((states * kept).sum(1) / kept.sum(1))

    with torch.inference_mode():
        clock("MiniLM 16 x 64", embed)


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_memory(name: str, work: Callable[[], object]) -> None:
    """Prints the KiB by which resident memory peaks above where it started, after a first call."""
    work()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    print(f"{name}\t{status('VmHWM:') - before}", flush=True)


def train(meter: Meter, name: str, model: nn.Module, forward: Callable[[], Tensor]) -> None:
    goal = torch.randn_like(forward())
    # The fused update is PyTorch's fastest on the CPU, though not its default.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step() -> None:
        nn.functional.mse_loss(forward(), goal).backward()
        optimizer.step()
        optimizer.zero_grad()

    meter(name, step)


def training(meter: Meter) -> None:
    torch.manual_seed(0)
    x, lstm = torch.randn(32, 32, 64), nn.LSTM(64, 128, num_layers=2, batch_first=True)
    train(meter, "LSTM step", lstm, lambda: lstm(x)[0])

    source, target = torch.randn(16, 32, 128), torch.randn(16, 32, 128)
    model = nn.Transformer(128, 4, 2, 2, dim_feedforward=256, dropout=0.0, batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask(32)
    train(meter, "Transformer step", model, lambda: model(source, target, tgt_mask=causal, tgt_is_causal=True))


def main() -> None:
    match sys.argv[1:]:
        case ["inference", gpt2, bert]:
            inference(gpt2, bert)
        case ["training"]:
            training(clock)
        case ["training", "memory"]:
            training(peak_memory)
        case _:
            sys.exit("usage: torch_models.py inference GPT2 BERT | training [memory]")


if __name__ == "__main__":
    main()
