"""PyTorch's side of the GPU benchmark, and the card's rate of copying: `torch_gpu.py DEVICE eager|compile [PART..]`."""

import sys
import time
from collections.abc import Callable, Sequence

import torch
from stopwatch import microseconds
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch_gpu_models import HALF, MODELS, Function, Work, fast, randn
from torch_rows import dropout_norm_by_layer, returns, rope, selective_scan, swiglu

Case = Callable[[bool], Work]
Shapes = Sequence[Sequence[int]]
SINGLE = torch.float32
VECTOR, SQUARE, MATRIX, TOKENS = [1 << 26], [4096, 4096], [16384, 2048], [32768, 4096]
HEADS_64, HEADS_128, IMAGES = [16, 12, 1024, 64], [2, 32, 4096, 128], [64, 64, 56, 56]
SEQUENCES = [8, 4096, 2048]


def forward(shapes: Shapes, op: Function, dtype: torch.dtype = HALF) -> Case:
    def build(compiles: bool) -> Work:
        inputs, function = [randn(*shape, dtype=dtype) for shape in shapes], fast(op, compiles)
        return lambda: function(*inputs)

    return build


def single(shape: Sequence[int], op: Function) -> Case:
    return forward([shape], op, SINGLE)


def both_ways(shapes: Shapes, op: Function, dtype: torch.dtype = HALF, channels_last: bool = False) -> Case:
    def build(compiles: bool) -> Work:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        leaves = [randn(*shape, dtype=dtype).to(memory_format=layout).requires_grad_() for shape in shapes]
        grad, function = torch.randn_like(op(*leaves)), fast(op, compiles)
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad)

    return build


def conv(images: list[int], groups: int, dtype: torch.dtype) -> Case:
    shapes = [images, [images[1], images[1] // groups, 3, 3]]
    return both_ways(shapes, lambda x, w: F.conv2d(x, w, padding=1, groups=groups), dtype, dtype == HALF)


def add_norm(x: Tensor, skip: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    h = x + skip
    return F.rms_norm(h, gain.shape, gain, 1e-5), h


def distill(student: Tensor, teacher: Tensor) -> Tensor:
    s, t = student.log_softmax(-1), teacher.log_softmax(-1)
    return (t.exp() * (t - s)).sum(-1)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, True) / 127
    return (x / scale).round().char(), scale


def rotation(way: Callable[[Shapes, Function], Case]) -> Case:
    def build(compiles: bool) -> Work:
        cos, sin = (randn(HEADS_128[2], HEADS_128[3] // 2, dtype=HALF) for _ in range(2))
        return way([HEADS_128], lambda x: rope(x, cos, sin))(compiles)

    return build


def discounted(way: Callable[[Shapes, Function, torch.dtype], Case]) -> Case:
    def build(compiles: bool) -> Work:
        done = torch.rand(MATRIX) < 0.01
        return way([MATRIX], lambda reward: returns(reward, done), SINGLE)(compiles)

    return build


def mamba(x: Tensor, step: Tensor, rate: Tensor) -> Tensor:
    return selective_scan(x, step, rate.abs())


def causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def flex(visible: Function, score_mod: Function | None = None) -> Case:
    """Causal `flex_attention`. It is compiled in both modes, since it has no fused kernel otherwise."""

    def build(_compiles: bool) -> Work:
        device, length = torch.get_default_device(), HEADS_64[2]
        mask = create_block_mask(lambda _b, _h, q, k: (k <= q) & visible(q, k), None, None, length, length, device)
        attend = fast(lambda q, k, v: flex_attention(q, k, v, score_mod, mask), True)
        return both_ways([HEADS_64] * 3, attend)(False)

    return build


def alibi(compiles: bool) -> Work:
    slopes = torch.rand(12)
    return flex(torch.ge, lambda score, _b, head, q, k: score + slopes[head] * (k - q))(compiles)


def cross_entropy(compiles: bool) -> Work:
    labels = torch.randint(50257, [4096])
    return both_ways([[4096, 50257]], lambda x: F.cross_entropy(x, labels))(compiles)


def projected(compiles: bool) -> Work:
    labels = torch.randint(128256, [16384])
    return both_ways([[16384, 2048], [128256, 2048]], lambda x, w: F.cross_entropy(x @ w.T, labels))(compiles)


def embedding(compiles: bool) -> Work:
    tokens = torch.randint(50257, [16384])
    return both_ways([[50257, 1024]], lambda table: F.embedding(tokens, table), SINGLE)(compiles)


def lstm(compiles: bool) -> Work:
    layer, x = torch.nn.LSTM(512, 512, batch_first=True), torch.randn(64, 64, 512, requires_grad=True)
    grad = torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], grad)


def index_add(compiles: bool) -> Work:
    targets, shapes = torch.randint(100_000, [1_000_000]), [[100_000, 128], [1_000_000, 128]]
    return forward(shapes, lambda nodes, messages: nodes.index_add(0, targets, messages), SINGLE)(compiles)


def cholesky(compiles: bool) -> Work:
    x = torch.randn(2048, 2048)
    positive = x @ x.T + torch.eye(2048) * 2048
    return lambda: torch.linalg.cholesky(positive)


def upload(compiles: bool) -> Work:
    x = torch.randn(1 << 25, device="cpu")
    return lambda: x.to(torch.get_default_device())


CASES: dict[str, Case] = {
    **MODELS,
    "user/gated_both": both_ways([VECTOR] * 2, lambda x, y: x * x.sigmoid() * y.tanh() + 0.5 * x, SINGLE),
    "user/swiglu_both": both_ways([[16384, 8192]] * 2, lambda gate, up: F.silu(gate) * up),
    "user/add_norm": forward([TOKENS, TOKENS, [4096]], add_norm),
    "user/add_norm_both": both_ways([TOKENS, TOKENS, [4096]], lambda *inputs: add_norm(*inputs)[0]),
    "user/distill_both": both_ways([[4096, 128256]] * 2, distill),
    "user/quantize": forward([TOKENS], quantize),
    "user/rope": rotation(forward),
    "user/rope_both": rotation(both_ways),
    "user/packed_swiglu": forward([[16384, 16384]], swiglu),
    "user/packed_swiglu_both": both_ways([[16384, 16384]], swiglu),
    "user/dropout_norm": forward([TOKENS, TOKENS, [4096]], dropout_norm_by_layer),
    "user/dropout_norm_both": both_ways([TOKENS, TOKENS, [4096]], dropout_norm_by_layer),
    "user/selective_scan": forward([SEQUENCES, SEQUENCES, [4096]], mamba),
    "user/selective_scan_both": both_ways([SEQUENCES, SEQUENCES, [4096]], mamba),
    "user/returns": discounted(forward),
    "user/returns_both": discounted(both_ways),
    "attention/d64": forward([HEADS_64] * 3, causal),
    "attention/d64_both": both_ways([HEADS_64] * 3, causal),
    "attention/d128": forward([HEADS_128] * 3, causal),
    "attention/d128_both": both_ways([HEADS_128] * 3, causal),
    "attention/alibi_both": alibi,
    "attention/soft_cap_both": flex(torch.ge, lambda score, *_: (score / 50).tanh() * 50),
    "attention/window_both": flex(lambda q, k: q - k < 256),
    "attention/documents_both": flex(lambda q, k: q // 256 == k // 256),
    "attention/f32_both": both_ways([[8, 12, 1024, 64]] * 3, causal, SINGLE),
    "layer/linear_both": both_ways([[16384, 768], [3072, 768], [3072]], F.linear),
    "layer/conv_both": conv([128, 128, 28, 28], 1, HALF),
    "layer/conv_f32_both": conv(IMAGES, 1, SINGLE),
    "layer/depthwise_f32_both": conv(IMAGES, 64, SINGLE),
    "layer/batch_norm_both": both_ways(
        [[128, 256, 56, 56], [256], [256]], lambda x, w, b: F.batch_norm(x, None, None, w, b, True)
    ),
    "layer/group_norm_both": both_ways([[16, 320, 64, 64], [320], [320]], lambda x, w, b: F.group_norm(x, 32, w, b)),
    "layer/layer_norm_both": both_ways([[16384, 1024], [1024], [1024]], lambda x, w, b: F.layer_norm(x, [1024], w, b)),
    "layer/dropout_both": both_ways([[16384, 1024]], lambda x: F.dropout(x, 0.1), SINGLE),
    "layer/max_pool_both": both_ways([IMAGES], lambda x: F.max_pool2d(x, 2), SINGLE),
    "layer/cross_entropy_both": cross_entropy,
    "layer/linear_cross_entropy_both": projected,
    "layer/two_ops_apart_both": projected,
    "layer/embedding_both": embedding,
    "layer/lstm_both": lstm,
    "cast/f32_to_bf16": single(VECTOR, lambda x: x.bfloat16()),
    "cast/bf16_to_f32": forward([VECTOR], lambda x: x.float()),
    "cast/f32_to_u8": single(VECTOR, lambda x: x.byte()),
    "op/add": forward([VECTOR] * 2, torch.add, SINGLE),
    "op/tiny_add": forward([[16]] * 2, torch.add, SINGLE),
    "op/bias_add": forward([MATRIX, [2048]], torch.add, SINGLE),
    "op/exp": single(VECTOR, torch.exp),
    "op/gelu": forward([VECTOR], F.gelu),
    "op/matmul_f32": forward([SQUARE] * 2, torch.matmul, SINGLE),
    "op/matmul_bf16": forward([SQUARE] * 2, torch.matmul),
    "op/transpose": single(MATRIX, lambda x: x.t().contiguous()),
    "op/permute_heads": forward([[64, 1024, 16, 64]], lambda x: x.transpose(1, 2).contiguous()),
    "op/cat": forward([MATRIX] * 2, lambda a, b: torch.cat([a, b], 1)),
    "op/sum": single(MATRIX, torch.sum),
    "op/sum_rows": single(MATRIX, lambda x: x.sum(1)),
    "op/sum_columns": single(MATRIX, lambda x: x.sum(0)),
    "op/argmax_rows": single(MATRIX, lambda x: x.argmax(1)),
    "op/var_rows": single(MATRIX, lambda x: x.var(1)),
    "op/softmax_rows": single(MATRIX, lambda x: x.softmax(-1)),
    "op/softmax_one_row": single([1, 1 << 22], lambda x: x.softmax(-1)),
    "op/cumsum_rows": single(MATRIX, lambda x: x.cumsum(1)),
    "op/cumsum_one_row": single(VECTOR, lambda x: x.cumsum(0)),
    "op/sort_rows": single(MATRIX, lambda x: x.sort(stable=True)),
    "op/sort_one_row": single([1 << 24], lambda x: x.sort(stable=True)),
    "op/topk_logits": single([64, 128256], lambda x: x.topk(50)),
    "op/sample_logits": single([64, 128256], lambda x: x.softmax(-1).multinomial(1, True)),
    "op/randn": single(MATRIX, torch.randn_like),
    "op/index_add": index_add,
    "op/rfft": single(SQUARE, torch.fft.rfft),
    "op/cholesky": cholesky,
    "op/upload": upload,
    "op/download": single([1 << 25], lambda x: x.cpu()),
}


def clock(name: str, work: Work) -> None:
    """Prints the time of a call among several that are waited for once."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if torch.get_default_device().type == "cuda":
            torch.cuda.synchronize(torch.get_default_device())
        return time.perf_counter() - start

    batch(3)
    calls = min(1000, max(1, int(0.03 / batch(1))))
    print(f"{name}\t{microseconds(lambda: batch(calls), 0.1) / calls:.3f}", flush=True)


def copy() -> None:
    source, target = torch.randn(VECTOR), torch.empty(VECTOR)
    clock("copy", lambda: target.copy_(source))
    print(f"copy bytes\t{2 * source.nbytes}")


def main() -> None:
    device, mode, *parts = sys.argv[1:]
    torch.set_default_device(device)
    # Its convolutions would otherwise round f32 to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    copy()
    for name, build in CASES.items():
        if not parts or any(part in name for part in parts):
            clock(name, build(mode == "compile"))
            # Past a few shapes of one function, the compiler would fall back to eager.
            torch.compiler.reset()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
