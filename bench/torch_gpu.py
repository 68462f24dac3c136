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

    print(f"{name}\t{microseconds(batch, 0.1) / calls:.3f}", flush=True)


def both_ways(
    name: str, shapes: list[list[int]], op: Callable[..., torch.Tensor], dtype: torch.dtype = torch.float32
) -> None:
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    grad = torch.ones_like(op(*leaves))

    def work() -> None:
        op(*leaves).backward(grad)
        for leaf in leaves:
            leaf.grad = None

    time(name, 5, work)


def suite() -> None:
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

    transformer("training Transformer step", torch.float32)
    transformer("other Transformer step in bf16", torch.bfloat16)
    tensors()
    layers()


def transformer(name: str, dtype: torch.dtype) -> None:
    width, length = SIDE // 8, SIDE // 16
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True, dtype=dtype)
    model, data = torch.nn.TransformerEncoder(layer, 4), torch.randn(16, length, width, dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(length, DEVICE, dtype)

    def step() -> None:
        F.mse_loss(model(data, mask, is_causal=True), data).backward()
        optimizer.step()
        optimizer.zero_grad()

    time(name, 3, step)


def tensors() -> None:
    x, row = torch.randn(4 * SIDE, SIDE // 2), torch.randn(SIDE // 2)
    time("other bias add", 10, lambda: x + row)
    time("other transposed copy", 10, lambda: x.t().contiguous())
    time("other sum", 10, x.sum)
    time("other sum of rows", 10, lambda: x.sum(1))
    time("other sum of columns", 10, lambda: x.sum(0))
    time("other argmax of rows", 10, lambda: x.argmax(1))
    time("other variance of rows", 10, lambda: x.var(1))
    time("other cumsum of rows", 5, lambda: x.cumsum(1))
    time("other sort of rows", 1, lambda: x.sort(dim=1, stable=True))
    time("other randn", 10, lambda: torch.randn_like(x))
    time("other softmax", 10, lambda: x.softmax(-1))


def layers() -> None:
    rows, width, half = 4 * SIDE, SIDE // 4, torch.bfloat16
    shapes = [[rows, width], [width], [width]]
    both_ways("other layer norm in bf16", shapes, lambda x, w, b: F.layer_norm(x, [width], w, b), half)
    both_ways("other dropout", [[rows, width]], lambda x: F.dropout(x, 0.1))
    labels, tokens = torch.randint(0, 50257, [SIDE]), torch.randint(0, 50257, [rows])
    both_ways("other cross-entropy in bf16", [[SIDE, 50257]], lambda x: F.cross_entropy(x, labels), half)
    both_ways("other embedding", [[50257, width]], lambda table: F.embedding(tokens, table))
    heads, images = [8, 12, SIDE // 4, 64], [SIDE // 64, 64, 56, 56]
    both_ways("other attention", [heads] * 3, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True))
    both_ways("other convolution", [images, [64, 64, 3, 3]], lambda x, w: F.conv2d(x, w, padding=1))
    both_ways("other depthwise convolution", [images, [64, 1, 3, 3]], lambda x, w: F.conv2d(x, w, padding=1, groups=64))
    both_ways("other batch norm", [images, [64], [64]], lambda x, w, b: F.batch_norm(x, None, None, w, b, True))
    both_ways("other max pooling", [images], lambda x: F.max_pool2d(x, 2))
    lstm = torch.nn.LSTM(SIDE // 8, SIDE // 8)
    both_ways("other LSTM", [[64, 64, SIDE // 8]], lambda x: lstm(x)[0])


if __name__ == "__main__":
    torch.set_default_device(DEVICE)
    # Its convolutions would otherwise round f32 to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    suite()
