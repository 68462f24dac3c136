"""The cases of wide/src/training.rs in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn
from wide_inputs import PASSES, Cases, Work, bf16, data, f32, ids, op

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantized(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = x.abs().max().float() / torch.finfo(dtype).max
    return (x.float() / scale).to(dtype), scale


def scaled(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    """On a CPU without float8 instructions this is faster than `_scaled_mm`."""
    return (a.to(bf16) @ b.to(bf16)) * (of_a * of_b)


def products() -> Cases:
    def float8() -> Work:
        x, weight, scale = data(512, 1024).to(E4M3), data(1024, 1024).to(E4M3), torch.tensor(0.5)
        return lambda: (scaled(x, weight.T, scale, scale),)

    def int8(rows: int, inner: int) -> Work:
        x, weight = ((data(size, inner) * 63).to(torch.int8) for size in (rows, 1024))
        of_rows, of_columns = data(rows, 1), data(1, 1024)
        return lambda: (torch._int_mm(x, weight.T) * of_rows * of_columns,)

    def float8_linear() -> Work:
        inputs, gradient = [data(512, 768, dtype=bf16), data(768, 768, dtype=bf16)], data(512, 768, dtype=bf16)

        def work() -> list[Tensor]:
            (x, of_x), (weight, of_weight) = (quantized(x, E4M3) for x in inputs)
            y, (g, of_g) = scaled(x, weight.T, of_x, of_weight), quantized(gradient, E5M2)
            return [y, scaled(g, weight, of_g, of_weight), scaled(g.T, x, of_g, of_x)]

        return work

    def grouped(dtype: torch.dtype) -> Work:
        ends = torch.tensor([400, 112, 0, 256, 304, 208, 512, 256]).cumsum(0).int()
        return op(partial(F.grouped_mm, offs=ends), data(2048, 256, dtype=dtype), data(8, 256, 512, dtype=dtype))

    def projected(dtype: torch.dtype) -> Work:
        inputs = ids(16384, 2048), data(2048, 128, dtype=dtype), data(16384, 128, dtype=dtype) * 0.0625
        return op(lambda labels, x, weight: F.cross_entropy(x @ weight.T, labels), *inputs)

    yield "scaled_float8", float8
    for rows, inner in [(512, 1024), (512, 4096), (32, 4096)]:
        yield f"scaled_i8_{rows}x{inner}", partial(int8, rows, inner)
    yield "float8_linear_fwdbwd", float8_linear
    for name, dtype in [("f32", f32), ("bf16", bf16)]:
        for way in PASSES:
            yield f"grouped_{name}_{way}", partial(grouped, dtype)
        yield f"linear_cross_entropy_{name}_fwdbwd", partial(projected, dtype)
        yield f"two_ops_apart_{name}_fwdbwd", partial(projected, dtype)


def warps() -> Cases:
    def sample(channels: int, mode: str = "bilinear", padding: str = "zeros") -> Work:
        side = 128 if channels == 3 else 64
        run = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
        return op(run, data(8, channels, side, side), data(8, side, side, 2) * 0.55)

    for way in PASSES:
        yield f"grid_sample_rgb_{way}", partial(sample, 3)
        yield f"grid_sample_features_{way}", partial(sample, 32)
        yield f"affine_grid_{way}", lambda: op(lambda x: F.affine_grid(x, [8, 3, 128, 128], False), data(8, 2, 3))
        yield f"unfold_{way}", lambda: op(lambda x: F.unfold(x, 3, padding=1), data(8, 32, 32, 32))
        yield f"fold_{way}", lambda: op(lambda x: F.fold(x, (32, 32), 3, padding=1), data(8, 288, 1024))
    yield "grid_sample_nearest_fwd", partial(sample, 3, "nearest", "border")
    yield "grid_sample_bicubic_fwd", partial(sample, 3, "bicubic", "reflection")
    yield "unfold_patches", lambda: op(lambda x: F.unfold(x, 16, stride=16), data(8, 3, 224, 224))


def sequences() -> Cases:
    def ctc() -> Work:
        others = ids(31, 16, 50) + 1, ids(50, 16) + 150, ids(20, 16) + 30
        return op(lambda x: F.ctc_loss(x.log_softmax(-1), *others), data(200, 16, 32))

    def bags(mode: str) -> Work:
        words, offsets = ids(20_000, 40_960), torch.arange(0, 40_960, 20)
        return op(lambda weight: F.embedding_bag(words, weight, offsets, mode=mode), data(20_000, 64))

    for way in PASSES:
        yield f"ctc_loss_{way}", ctc
        for mode in ("sum", "mean", "max"):
            yield f"embedding_bag_{mode}_{way}", partial(bags, mode)


def random() -> Cases:
    def first(fill: Callable[[Tensor], Tensor], rows: int = 1024, columns: int = 768) -> Callable[[], Work]:
        return lambda: op(lambda: fill(torch.empty(rows, columns)))

    def sampler(draw: Callable[[Tensor], Tensor], scale: float = 1) -> Callable[[], Work]:
        return lambda: op(draw, (data(512, 512) + 2.5) * scale)

    yield "init_xavier_uniform", first(nn.init.xavier_uniform_)
    yield "init_kaiming_normal", first(nn.init.kaiming_normal_)
    yield "init_trunc_normal", first(lambda x: nn.init.trunc_normal_(x, 0, 0.02, -0.04, 0.04))
    yield "init_trunc_normal_wide", first(lambda x: nn.init.trunc_normal_(x, 0, 0.02))
    yield "init_orthogonal", first(nn.init.orthogonal_, 512, 512)
    yield "exponential", sampler(lambda x: distributions.Exponential(x).rsample())
    yield "poisson_small", sampler(torch.poisson)
    yield "poisson_large", sampler(torch.poisson, 40)
    yield "gamma", sampler(torch._standard_gamma)
    yield "gamma_fwdbwd", sampler(torch._standard_gamma)
    yield "beta", sampler(lambda x: distributions.Beta(x, x).rsample())
    yield "dirichlet", sampler(lambda x: distributions.Dirichlet(x).rsample())


FAMILIES = [products, warps, sequences, random]
