"""PyTorch's side of the GPU suite: the cases of product/src/gpu.rs, and the card's rate of copying."""

import sys
from collections.abc import Callable

import torch
from stopwatch import microseconds
from torch.nn import functional as F

DEVICE, SIDE = torch.device(sys.argv[1]), int(sys.argv[2])


def time(name: str, calls: int, work: Callable[[], object]) -> None:
    def batch() -> None:
        for _ in range(calls):
            work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize(DEVICE)

    print(f"{name}\t{microseconds(batch) / calls:.3f}", flush=True)


def main() -> None:
    torch.set_default_device(DEVICE)
    x, y, copy = (torch.randn(4 * SIDE * SIDE) for _ in range(3))
    half, small = x.bfloat16(), torch.randn(16)
    time("copy", 10, lambda: copy.copy_(x))
    time("cast f32 to bf16", 10, x.bfloat16)
    time("cast bf16 to f32", 10, half.float)
    time("cast f32 to u8", 10, x.byte)
    time("op add f32", 10, lambda: x + y)
    time("op exp f32", 10, x.exp)
    time("op gelu bf16", 10, lambda: F.gelu(half))
    time("tiny add", 1000, lambda: small + small)

    a, b = x.detach().requires_grad_(), y.detach().requires_grad_()
    time("fused gated", 10, lambda: torch.autograd.grad(a * a.sigmoid() * b.tanh() + 0.5 * a, [a, b], x))
    matrix = torch.randn(SIDE, SIDE)
    narrow = matrix.bfloat16()
    time("matmul f32", 3, lambda: matrix @ matrix)
    time("matmul bf16", 3, lambda: narrow @ narrow)

    width, length = SIDE // 8, SIDE // 16
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
    model, data = torch.nn.TransformerEncoder(layer, 4), torch.randn(16, length, width)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(length, DEVICE)

    def step() -> None:
        F.mse_loss(model(data, mask, is_causal=True), data).backward()
        optimizer.step()
        optimizer.zero_grad()

    time("training Transformer step", 3, step)


if __name__ == "__main__":
    main()
