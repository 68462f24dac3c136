"""PyTorch's side of product/src/formulas.rs, and its fused optimizers. `--compile` compiles the formulas."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from stopwatch import clock
from torch import Tensor

SHAPES = [(262_144, 8), (2730, 768), (42, 50_257)]


def residual_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    total = x + residual
    return total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def distil(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (student * 0.5).log_softmax(-1), (teacher * 0.5).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def leaf(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    values = torch.arange(torch.Size(shape).numel()) * 7919 % 8000 / 1000 - 4
    return values.reshape(shape).to(dtype).requires_grad_()


def status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


def report(name: str, work: Callable[[], object]) -> None:
    if not any(part in name for part in os.environ.get("BENCH_ONLY", "").split(",")):
        return
    if "memory" not in sys.argv:
        return clock(name, work)
    work()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    print(f"{name}\t{status('VmHWM:') - before}", flush=True)


def case(op: Callable[..., object], *inputs: Tensor) -> None:
    name = f"{op.__name__} {str(inputs[0].dtype).removeprefix('torch.')} {inputs[0].shape[1]}"
    torch.compiler.reset()
    run = torch.compile(op, dynamic=False) if "--compile" in sys.argv else op
    with torch.no_grad():
        report(f"{name} forward", lambda: run(*inputs))
    result, leaves = op(*inputs), [x for x in inputs if x.requires_grad]
    if isinstance(result, Tensor):
        seed = leaf(result.shape, result.dtype).detach()
        report(f"{name} backward", lambda: torch.autograd.grad(run(*inputs), leaves, seed))


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            x, other = leaf(shape, dtype), leaf(shape, dtype)
            case(residual_norm, x, other, leaf(shape[1:], dtype))
            case(distil, x, other.detach().sin())
            case(quantize, other.detach().sin())
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "Sgd": torch.optim.SGD,
        "Sgd with momentum": partial(torch.optim.SGD, momentum=0.9),
        "AdamW": torch.optim.AdamW,
    }
    for name, make in optimizers.items():
        weights = [leaf((512, 512), torch.float32) for _ in range(16)]
        for weight in weights:
            weight.grad = weight.detach().sin()
        report(name, make(weights, lr=1e-6, fused=True).step)


if __name__ == "__main__":
    main()
