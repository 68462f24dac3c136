"""PyTorch's side of product/src/formulas.rs, and its fused optimizers. `--compile` compiles the formulas."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from stopwatch import microseconds
from torch import Tensor

SHAPES = [(262_144, 8), (2730, 768), (42, 50_257)]
# A small and a large shape for each kernel.
HEADS = [(2, 8, 100, 64), (2, 16, 512, 128)]
HIDDEN = [(96, 1376), (384, 5632)]
STREAMS = [(200, 512), (2048, 1024)]
SEQUENCES = [(4, 192, 100), (2, 512, 2048)]
EPISODES = [(2048, 48), (64, 32_000)]

Op = Callable[..., object]


def residual_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    total = x + residual
    return total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def distil(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (student * 0.5).log_softmax(-1), (teacher * 0.5).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope_by_addcmul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)], -1)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def dropout_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return residual_norm(F.dropout(x, 0.1), residual, weight)


def dropout_norm_by_layer(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(F.dropout(x, 0.1) + residual, weight.shape, weight, 1e-5)


def by_doubling(x: Tensor, factor: Tensor) -> Tensor:
    """`h[i] = factor[i] * h[i - 1] + x[i]` along the last axis, in steps that each reach twice as far."""
    reach = 1
    while reach < x.shape[-1]:
        x = torch.addcmul(x, factor, F.pad(x[..., :-reach], (reach, 0)))
        factor = factor * F.pad(factor[..., :-reach], (reach, 0))
        reach *= 2
    return x


def by_loop(x: Tensor, factor: Tensor) -> Tensor:
    """The same, a position at a time."""
    terms, factors = (each.movedim(-1, 0).contiguous().unbind() for each in (x, factor))
    states = [terms[0]]
    for term, own in zip(terms[1:], factors[1:], strict=True):
        states.append(torch.addcmul(term, own, states[-1]))
    return torch.stack(states).movedim(0, -1)


def selective_scan(x: Tensor, step: Tensor, rate: Tensor, scan: Callable[..., Tensor] = by_doubling) -> Tensor:
    step = F.softplus(step)
    return scan(step * x, (-step * rate.unsqueeze(-1)).exp())


def returns(reward: Tensor, done: Tensor, scan: Callable[..., Tensor] = by_doubling) -> Tensor:
    return scan(reward.flip(-1), (~done.flip(-1)).to(reward.dtype) * 0.99).flip(-1)


def leaf(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    values = torch.arange(torch.Size(shape).numel()) * 7919 % 8000 / 1000 - 4
    return values.reshape(shape).to(dtype).requires_grad_()


def status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


def kibibytes(work: Callable[[], object]) -> float:
    work()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


def is_wanted(name: str) -> bool:
    return any(part in name for part in os.environ.get("BENCH_ONLY", "").split(","))


def report(name: str, ways: Sequence[Callable[[], object]]) -> None:
    """Prints the figure of the best way."""
    if is_wanted(name):
        print(f"{name}\t{min(map(kibibytes if 'memory' in sys.argv else microseconds, ways)):.3f}", flush=True)


def case(op: Op, *inputs: Tensor, others: Sequence[Op] = ()) -> None:
    """Eager PyTorch may take any of the `others`, which are the same op written in other ways."""
    name = f"{op.__name__} {str(inputs[0].dtype).removeprefix('torch.')} {inputs[0].shape[-1]}"
    if not is_wanted(f"{name} forward") and not is_wanted(f"{name} backward"):
        return
    ways = [op, *others]
    if "--compile" in sys.argv:
        torch.compiler.reset()
        ways = [torch.compile(op, dynamic=False)]
    with torch.no_grad():
        report(f"{name} forward", [partial(way, *inputs) for way in ways])
        result = op(*inputs)
    if isinstance(result, Tensor):
        seed, leaves = leaf(result.shape, result.dtype).detach(), [x for x in inputs if x.requires_grad]

        def both(way: Callable[..., Tensor]) -> object:
            return torch.autograd.grad(way(*inputs), leaves, seed)

        report(f"{name} backward", [partial(both, way) for way in ways])


def kernels(dtype: torch.dtype) -> None:
    shape: tuple[int, ...]
    for shape in HEADS:
        angle = leaf((shape[2], shape[3] // 2), dtype).detach()
        case(rope, leaf(shape, dtype), angle.cos(), angle.sin(), others=[rope_by_addcmul])
    for shape in HIDDEN:
        case(swiglu, leaf(shape, dtype))
    for shape in STREAMS:
        inputs = leaf(shape, dtype), leaf(shape, dtype), leaf(shape[1:], dtype)
        case(dropout_norm, *inputs, others=[dropout_norm_by_layer])
    for shape in SEQUENCES:
        inputs = leaf(shape, dtype), leaf(shape, dtype), leaf(shape[1:2], dtype).detach().abs().requires_grad_()
        case(selective_scan, *inputs, others=[partial(selective_scan, scan=by_loop)])
    for shape in EPISODES:
        done = leaf(shape, torch.float32).detach() > 3.9
        case(returns, leaf(shape, dtype), done, others=[partial(returns, scan=by_loop)])


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            x, other = leaf(shape, dtype), leaf(shape, dtype)
            case(residual_norm, x, other, leaf(shape[1:], dtype))
            case(distil, x, other.detach().sin())
            case(quantize, other.detach().sin())
        kernels(dtype)
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "Sgd": torch.optim.SGD,
        "Sgd with momentum": partial(torch.optim.SGD, momentum=0.9),
        "AdamW": torch.optim.AdamW,
    }
    for name, make in optimizers.items():
        if is_wanted(name):
            weights = [leaf((512, 512), torch.float32) for _ in range(16)]
            for weight in weights:
                weight.grad = weight.detach().sin()
            report(name, [make(weights, lr=1e-6, fused=True).step])


if __name__ == "__main__":
    main()
