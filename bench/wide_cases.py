"""The cases of wide/src/layers.rs and tensors.rs in PyTorch."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from wide_inputs import PASSES, VOCABULARY, Cases, Work, bf16, data, f16, f32, f64, ids, op


def product(dtype: torch.dtype, m: int, k: int, n: int, layout: str) -> Work:
    """In `layout`, a `t` makes that operand a transposed view."""
    a = data(k, m, dtype=dtype).t() if layout[0] == "t" else data(m, k, dtype=dtype)
    b = data(n, k, dtype=dtype).t() if layout[1] == "t" else data(k, n, dtype=dtype)
    return op(torch.matmul, a, b)


def matmul() -> Cases:
    for n in (256, 1024, 2048):
        yield f"f32_{n}", partial(product, f32, n, n, n, "nn")
    for n in (256, 2048):
        yield f"bf16_{n}", partial(product, bf16, n, n, n, "nn")
    yield "f64_1024", partial(product, f64, 1024, 1024, 1024, "nn")
    yield "f16_256", partial(product, f16, 256, 256, 256, "nn")
    for m in (1, 4, 16):
        yield f"f32_decode_m{m}", partial(product, f32, m, 2048, 5632, "nt")
        yield f"bf16_decode_m{m}", partial(product, bf16, m, 2048, 5632, "nt")
    yield "f16_decode_m1", partial(product, f16, 1, 2048, 5632, "nt")
    for layout in ("nt", "tn"):
        yield f"f32_1024_{layout}", partial(product, f32, 1024, 1024, 1024, layout)
    yield "batched_96x128x64", lambda: op(lambda q, k: q @ k.transpose(1, 2), data(96, 128, 64), data(96, 128, 64))
    yield "batched_4096x8x8", lambda: op(torch.matmul, data(4096, 8, 8), data(4096, 8, 8))


def linear() -> Cases:
    def dense(dtype: torch.dtype, rows: int, inputs: int, outputs: int) -> Work:
        return op(F.linear, *(data(*shape, dtype=dtype) for shape in [(rows, inputs), (outputs, inputs), (outputs,)]))

    yield "f32_512x768x3072_fwdbwd", partial(dense, f32, 512, 768, 3072)
    yield "bf16_512x768x3072_fwdbwd", partial(dense, bf16, 512, 768, 3072)
    yield "f32_32x784x256_fwdbwd", partial(dense, f32, 32, 784, 256)


def conv() -> Cases:
    def convolution(dtype: torch.dtype, x: Sequence[int], w: Sequence[int], stride: int, padding: int) -> Work:
        run = partial(F.conv1d if len(x) == 3 else F.conv2d, stride=stride, padding=padding, groups=x[1] // w[1])
        return op(run, data(*x, dtype=dtype), data(*w, dtype=dtype))

    def stem() -> Work:
        # Images need no gradient.
        return op(partial(F.conv2d, data(4, 3, 224, 224), stride=2, padding=3), data(64, 3, 7, 7))

    def transposed() -> Work:
        return op(partial(F.conv_transpose2d, stride=2, padding=1), data(8, 128, 16, 16), data(128, 64, 4, 4))

    for mode in PASSES:
        yield f"stem_{mode}", stem
        yield f"3x3_{mode}", partial(convolution, f32, (8, 64, 56, 56), (64, 64, 3, 3), 1, 1)
        yield f"3x3_bf16_{mode}", partial(convolution, bf16, (8, 64, 56, 56), (64, 64, 3, 3), 1, 1)
        yield f"1x1_{mode}", partial(convolution, f32, (8, 512, 28, 28), (128, 512, 1, 1), 1, 0)
        yield f"depthwise_{mode}", partial(convolution, f32, (8, 384, 14, 14), (384, 1, 3, 3), 1, 1)
        yield f"1d_whisper_{mode}", partial(convolution, f32, (1, 384, 3000), (384, 384, 3), 2, 1)
        yield f"patches_{mode}", partial(convolution, f32, (4, 3, 224, 224), (384, 3, 16, 16), 16, 0)
        yield f"depthwise_stride_{mode}", partial(convolution, f32, (1, 96, 112, 112), (96, 1, 3, 3), 2, 1)
        yield f"depthwise_small_{mode}", partial(convolution, f32, (8, 960, 7, 7), (960, 1, 5, 5), 1, 2)
        yield f"transposed_{mode}", transposed
        yield f"3d_{mode}", lambda: op(partial(F.conv3d, padding=1), data(2, 32, 16, 32, 32), data(32, 32, 3, 3, 3))
    yield "3x3_512x7x7_batch1_fwd", partial(convolution, f32, (1, 512, 7, 7), (512, 512, 3, 3), 1, 1)
    yield "depthwise_7x7_bf16_fwd", partial(convolution, bf16, (4, 96, 56, 56), (96, 1, 7, 7), 1, 3)


def pool() -> Cases:
    def upsample(mode: str) -> Work:
        return op(partial(F.interpolate, scale_factor=2, mode=mode), data(2, 64, 64, 64))

    for mode in PASSES:
        yield f"max3x3_{mode}", lambda: op(lambda x: F.max_pool2d(x, 3, 2, 1), data(4, 64, 112, 112))
    yield "avg2x2_fwd", lambda: op(lambda x: F.avg_pool2d(x, 2), data(4, 128, 56, 56))
    yield "global_avg_fwd", lambda: op(lambda x: F.adaptive_avg_pool2d(x, 1), data(16, 2048, 7, 7))
    for mode in ("nearest", "bilinear"):
        yield f"{mode}2x", partial(upsample, mode)
    yield "bilinear2x_fwdbwd", partial(upsample, "bilinear")
    yield (
        "bicubic_antialias",
        lambda: op(partial(F.interpolate, size=224, mode="bicubic", antialias=True), data(1, 3, 768, 1024)),
    )
    yield "adaptive_avg_fwd", lambda: op(lambda x: F.adaptive_avg_pool2d(x, 6), data(8, 256, 13, 13))
    yield "pixel_shuffle_fwd", lambda: op(lambda x: F.pixel_shuffle(x, 2), data(2, 256, 64, 64))


def norm() -> Cases:
    def images(*shape: int) -> list[Tensor]:
        return [data(*shape), data(shape[1]), data(shape[1])]

    def layer(dtype: torch.dtype) -> Work:
        inputs = [data(*shape, dtype=dtype) for shape in [(8, 256, 768), (768,), (768,)]]
        return op(lambda x, w, b: F.layer_norm(x, (768,), w, b), *inputs)

    def batch_eval() -> Work:
        mean, variance = data(64), data(64) + 3
        return op(lambda x, w, b: F.batch_norm(x, mean, variance, w, b), *images(8, 64, 56, 56))

    def batch_train(*shape: int) -> Work:
        return op(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), *images(*shape))

    for mode in PASSES:
        yield f"layer_{mode}", partial(layer, f32)
        yield f"rms_{mode}", lambda: op(lambda x, w: F.rms_norm(x, (2048,), w, 1e-5), data(512, 2048), data(2048))
        yield f"group_{mode}", lambda: op(lambda x, w, b: F.group_norm(x, 32, w, b), *images(2, 320, 32, 32))
    yield "layer_bf16_fwd", partial(layer, bf16)
    yield "batch_eval_fwd", batch_eval
    yield "batch_train_56x56_fwdbwd", partial(batch_train, 8, 64, 56, 56)
    yield "batch_train_7x7_fwdbwd", partial(batch_train, 32, 512, 7, 7)


def softmax() -> Cases:
    def cross_entropy(dtype: torch.dtype) -> Work:
        return op(partial(F.cross_entropy, target=ids(VOCABULARY, 128)), data(128, VOCABULARY, dtype=dtype))

    for mode in PASSES:
        yield f"50k_{mode}", lambda: op(lambda x: x.softmax(-1), data(64, VOCABULARY))
    yield "8_experts_fwd", lambda: op(lambda x: x.softmax(-1), data(16384, 8))
    yield "cross_entropy_50k_fwdbwd", partial(cross_entropy, f32)
    yield "cross_entropy_50k_bf16_fwdbwd", partial(cross_entropy, bf16)


def long_attention(kind: str, dtype: torch.dtype) -> Work:
    """The fastest way that we found for each kind. Masks are made beforehand, and pieces of the queries skip later keys."""
    length, piece = 4096, 256
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    later = torch.zeros(length, length).masked_fill(ahead > 0, -torch.inf)
    slopes = torch.tensor([0.25, 0.0625, 0.015625, 0.00390625]).reshape(1, 4, 1, 1)
    bias = (later + slopes * ahead if kind == "alibi" else later[None, None]).to(dtype)
    masks = [bias[:, :, end - piece : end, :end].contiguous() for end in range(piece, length + 1, piece)]
    band = later[128:256, :256].masked_fill(ahead[128:256, :256] <= -128, -torch.inf).repeat(length // 128, 1, 1, 1)
    band[0, ..., :128] = -torch.inf
    band = band.to(dtype)

    def capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return torch.add(mask, (q * (0.125 / 50) @ k.transpose(2, 3)).tanh(), alpha=50).softmax(-1) @ v

    def in_pieces(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend = F.scaled_dot_product_attention if kind == "alibi" else capped
        pieces = zip(q.split(piece, 2), masks, strict=True)
        return torch.cat(
            [attend(own, k[:, :, : mask.shape[3]], v[:, :, : mask.shape[3]], mask) for own, mask in pieces], 2
        )

    def window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x[0].unflatten(1, (-1, 128)).transpose(0, 1) for x in (q, k, v))
        k, v = (torch.cat([x.roll(1, 0), x], 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, band).transpose(0, 1).flatten(1, 2)[None]

    def documents(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([causal(*each) for each in zip(*(x.split(1000, 2) for x in (q, k, v)), strict=True)], 2)

    causal = partial(F.scaled_dot_product_attention, is_causal=True)
    ways: dict[str, Callable[..., Tensor]] = {"long": causal, "window": window, "documents": documents}
    return op(ways.get(kind, in_pieces), *(data(1, length, 4, 64, dtype=dtype).transpose(1, 2) for _ in range(3)))


def attention() -> Cases:
    def prefill(dtype: torch.dtype, batch: int, heads: int, length: int) -> Work:
        # The heads are strided views, as after a projection.
        inputs = [data(batch, length, heads, 64, dtype=dtype).transpose(1, 2) for _ in range(3)]
        return op(partial(F.scaled_dot_product_attention, is_causal=True), *inputs)

    def decode(dtype: torch.dtype) -> Work:
        cached_k, cached_v = (data(1, 12, 2048, 64, dtype=dtype) for _ in range(2))

        def step(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cached_k[:, :, 2047:], cached_v[:, :, 2047:] = k, v
            return F.scaled_dot_product_attention(q, cached_k, cached_v)

        return op(step, *(data(1, 12, 1, 64, dtype=dtype) for _ in range(3)))

    def grouped() -> Work:
        run = partial(F.scaled_dot_product_attention, enable_gqa=True)
        return op(run, data(1, 32, 1, 64), data(1, 4, 2048, 64), data(1, 4, 2048, 64))

    for heads, length in [(12, 128), (12, 1024), (4, 4096)]:
        yield f"causal_{length}_fwd", partial(prefill, f32, 1, heads, length)
    yield "causal_1024_bf16_fwd", partial(prefill, bf16, 1, 12, 1024)
    yield "causal_512_fwdbwd", partial(prefill, f32, 2, 12, 512)
    for kind in ("long", "alibi", "soft_cap", "window", "documents"):
        for passes in PASSES:
            yield f"{kind}_f32_{passes}", partial(long_attention, kind, f32)
            yield f"{kind}_bf16_{passes}", partial(long_attention, kind, bf16)
    yield "decode_2048", partial(decode, f32)
    yield "decode_2048_bf16", partial(decode, bf16)
    yield "decode_2048_grouped", grouped


def reduce() -> Cases:
    def along(name: str, axis: int) -> Work:
        return op(partial(getattr(torch, "amax" if name == "max" else name), dim=axis), data(16, 128, 768))

    for axis, place in enumerate(("first", "middle", "last")):
        for name in ("sum", "max", "argmax", "var", "logsumexp", "cumsum"):
            yield f"{name}_{place}", partial(along, name, axis)


def elementwise() -> Cases:
    def function(name: str, dtype: torch.dtype) -> Work:
        x = (data(128, 3072) * 2 + (4.5 if name in ("log", "pow") else 0)).to(dtype)
        return op(partial(torch.pow, exponent=1.75) if name == "pow" else getattr(torch, name), x)

    for label, dtype in [("f32", f32), ("f64", f64), ("bf16", bf16)]:
        for name in ("exp", "log", "tanh", "erf", "pow", "sin"):
            yield f"{name}_{label}", partial(function, name, dtype)
    yield "broadcast_channel", lambda: op(torch.mul, data(16, 512, 7, 7), data(512, 1, 1))
    yield "broadcast_rgb", lambda: op(torch.sub, data(4, 224, 224, 3), data(3))
    yield "transposed_add", lambda: op(torch.add, data(1024, 1024), data(1024, 1024).t())
    yield "where", lambda: op(torch.where, data(128, 3072) > 0, data(128, 3072), data(128, 3072))
    yield "less_than", lambda: op(torch.lt, data(128, 3072), data(128, 3072))


def index() -> Cases:
    def scatter_add() -> Work:
        rows = ids(4096, 32768, 1).expand(32768, 64)
        return op(lambda x, source: x.scatter_add(0, rows, source), data(4096, 64), data(32768, 64))

    def masked_fill() -> Work:
        mask = torch.ones(256, 256, dtype=torch.bool).triu(1)
        return op(lambda x: x.masked_fill(mask, -9.0), data(2, 12, 256, 256))

    yield "select_rows", lambda: op(lambda i, x: x.index_select(0, i), ids(8192, 4096), data(8192, 256))
    yield "select_columns", lambda: op(lambda i, x: x.index_select(1, i), ids(2048, 1024), data(512, 2048))
    yield "gather_last", lambda: op(lambda i, x: x.gather(1, i), ids(1024, 512, 1024), data(512, 1024))
    yield "scatter_add_rows", scatter_add
    for mode in PASSES:
        yield f"embedding_{mode}", lambda: op(F.embedding, ids(30522, 16, 128), data(30522, 384))
    yield "masked_fill_causal", masked_fill
    yield "cat_rotary_halves", lambda: op(lambda x: torch.cat([x[..., 32:], x[..., :32]], 3), data(1, 32, 512, 64))
    yield "stack_images", lambda: op(lambda *xs: torch.stack(xs), *(data(3, 224, 224) for _ in range(16)))
    yield "stack_last", lambda: op(lambda *xs: torch.stack(xs, -1), data(512, 32, 32), data(512, 32, 32))
    yield "permute_heads", lambda: op(lambda x: x.permute(0, 2, 1, 3).contiguous(), data(8, 256, 12, 64))
    yield "permute_to_nhwc", lambda: op(lambda x: x.permute(0, 2, 3, 1).contiguous(), data(8, 64, 56, 56))


def sort() -> Cases:
    yield "flat_500k", lambda: partial(data(1, 500_000).sort, dim=1, descending=True, stable=True)
    yield "rows_4x50k", lambda: partial(data(4, VOCABULARY).sort, dim=1, descending=True, stable=True)
    yield "top50_of_50k", lambda: op(lambda x: x.topk(50, 1)[0], data(8, VOCABULARY))
    yield "top2_of_64", lambda: op(lambda x: x.topk(2, 1)[0], data(4096, 64))


def random() -> Cases:
    yield "randn", lambda: op(lambda: torch.randn(1024, 1024))
    yield "rand", lambda: op(lambda: torch.rand(1024, 1024))
    yield "dropout_fwdbwd", lambda: op(lambda x: F.dropout(x, 0.1), data(8, 128, 768))
    yield "multinomial_8x50k", lambda: op(lambda x: x.multinomial(1), data(8, VOCABULARY).softmax(-1))


def optim() -> Cases:
    # 10M parameters, in 17 layers.
    layers: list[tuple[int, ...]] = [(768, 768), (768,)] * 17

    def moving_average() -> Work:
        model = torch.nn.ParameterList(data(*shape) for shape in layers)
        blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=blend)

        def work() -> list[Tensor]:
            average.update_parameters(model)
            return [average.module.get_parameter("1").detach().double()]

        return work

    def steps(
        kind: Callable[..., torch.optim.Optimizer], shapes: list[tuple[int, ...]] = layers, **settings: float
    ) -> Work:
        parameters = [data(*shape).requires_grad_() for shape in shapes]
        for x in parameters:
            x.grad = data(*x.shape)
        optimizer = kind(parameters, lr=0.01, **settings)

        def work() -> list[Tensor]:
            optimizer.step()
            return [parameters[1].detach()]

        return work

    yield "adamw", partial(steps, torch.optim.AdamW)
    yield "adamw_vs_fused", partial(steps, torch.optim.AdamW, fused=True)
    yield "sgd", partial(steps, torch.optim.SGD)
    yield "sgd_momentum_vs_fused", partial(steps, torch.optim.SGD, momentum=0.9, fused=True)
    yield "muon", partial(steps, torch.optim.Muon, [(384, 384), (1536, 384), (384, 1536)])
    yield "adafactor", partial(steps, torch.optim.Adafactor)
    yield "moving_average", moving_average


def rnn() -> Cases:
    def recurrent(kind: type[torch.nn.RNNBase], batch: int, length: int) -> Work:
        layer = kind(256, 256, batch_first=True)
        layer.load_state_dict({key: data(*x.shape) * 0.03125 for key, x in layer.state_dict().items()})

        def run(x: Tensor) -> Tensor:
            if x.requires_grad:
                layer.zero_grad()
            return layer(x)[0]

        return op(run, data(batch, length, 256))

    for name, batch, length in [("batch1_fwd", 1, 128), ("batch32_fwdbwd", 32, 64)]:
        yield f"lstm_{name}", partial(recurrent, torch.nn.LSTM, batch, length)
        yield f"gru_{name}", partial(recurrent, torch.nn.GRU, batch, length)


def files() -> Cases:
    path = Path(tempfile.gettempdir(), "torch.safetensors")

    def save() -> Work:
        tensors = {f"w{i}": data(1000, 1000) for i in range(50)}

        def run() -> Tensor:
            # Ours syncs the file to disk, so this must too.
            save_file(tensors, path)
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            return torch.tensor(path.stat().st_size // 1_000_000)

        return op(run)

    def load() -> Work:
        save()()
        # `load_file` only maps the file; the clones read it.
        return op(lambda: {key: x.clone() for key, x in load_file(path).items()}["w49"])

    yield "save_200mb", save
    yield "load_200mb", load


FAMILIES = [
    matmul, linear, conv, pool, norm, softmax, attention, reduce, elementwise, index, sort, random, optim, rnn, files,
]  # fmt: skip
