"""PyTorch's side of the kernel benchmark; `--compile` times torch.compile on the fused chain."""

import os
import sys
from collections.abc import Callable

import torch
from stopwatch import clock
from torch import Tensor
from torch.nn.functional import gelu

LENGTHS = os.environ.get("BENCH_SIZES", "65536,4194304").split(",")
SIZES = list(zip(("cached", "large"), map(int, LENGTHS), strict=False))


def data(*shape: int) -> Tensor:
    n = torch.Size(shape).numel()
    return ((torch.arange(n) * 7919 % 8000).float() / 1000 - 4).reshape(shape)


def chain(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.sigmoid(x * 1.702) * y + x * x * 0.5


def train_chain(name: str, n: int, f: Callable[[Tensor, Tensor], Tensor]) -> None:
    x, y = data(n), data(n)
    clock(name, lambda: f(x.detach().requires_grad_(), y.detach().requires_grad_()).sum().backward())


def of_length(size: str, n: int) -> None:
    x, y = data(n), data(n)
    half, brain, brain2, byte, long = x.half(), x.bfloat16(), y.bfloat16(), x.byte(), x.long()
    rows: dict[str, Callable[[], Tensor]] = {
        "cast f32>f16": x.half,
        "cast f32>bf16": x.bfloat16,
        "cast f32>u8": x.byte,
        "cast f32>i64": x.long,
        "cast f16>f32": half.float,
        "cast bf16>f16": brain.half,
        "cast u8>f32": byte.float,
        "cast i64>f32": long.float,
        "op add": lambda: x + y,
        "op add bf16": lambda: brain + brain2,
        "op exp": x.exp,
        "op tanh": x.tanh,
        "op gelu": lambda: gelu(x),
        "op sum": x.sum,
    }
    for name, work in rows.items():
        clock(f"{name} {size}", work)
    train_chain(f"fused chain {size}", n, chain)


def of_fixed_shapes() -> None:
    m, bias, s, s2 = data(512, 1024), data(1024), data(512, 512), data(512, 512)
    sb, v, w, t = s.bfloat16(), data(1, 768), data(3072, 768), data(16)
    clock("op bias add", lambda: m + bias)
    clock("op transposed add", lambda: s.T + s2)
    clock("op sum axis 0", lambda: m.sum(0))
    clock("op softmax", lambda: m.softmax(-1))
    clock("matmul 512", lambda: s @ s2)
    clock("matmul 512 bf16", lambda: sb @ sb)
    clock("matmul vector", lambda: v @ w.T)
    clock("tiny add", lambda: t + t)
    train_chain("tiny chain", 16, chain)


def main() -> None:
    if "--compile" in sys.argv:
        for size, n in SIZES:
            train_chain(f"fused chain {size}", n, torch.compile(chain, dynamic=False))
        return
    for size, n in SIZES:
        of_length(size, n)
    of_fixed_shapes()


if __name__ == "__main__":
    main()
