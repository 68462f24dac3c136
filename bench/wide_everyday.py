"""The cases of wide/src/everyday.rs in PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from wide_inputs import PASSES, Cases, Work, bf16, channels_last, data, f32, f64, ids, op


def unary(run: Callable[..., Tensor], *shape: int) -> Callable[[], Work]:
    return lambda: op(run, data(*shape))


def picks() -> Cases:
    def put(index: Tensor, x: Tensor, source: Tensor | int = 0) -> Tensor:
        x[index] = source
        return x[4] * 1

    def scatter_max(index: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return x.scatter_reduce(0, index, y, "amax")

    yield "rows", lambda: op(lambda i, x: x[i], ids(8192, 32, 128) - 4096, data(8192, 256))
    yield "pairs", lambda: op(lambda i, j, x: x[i, j], ids(1024, 200_000), ids(1024, 200_000), data(1024, 1024))
    yield "mask", lambda: op(lambda mask, x: x[mask], data(1024, 1024) > 0, data(1024, 1024))
    yield "put_rows", lambda: op(put, torch.arange(0, 8192, 4), data(8192, 256), data(2048, 256))
    yield "put_mask", lambda: op(put, data(1024, 1024) > 0, data(1024, 1024))
    yield "scatter_max", lambda: op(scatter_max, ids(4096, 500_000), data(4096), data(500_000))
    yield "repeat_interleave", unary(lambda x: x.repeat_interleave(4, 0), 8, 512, 64)


def conv() -> Cases:
    def convolution(dtype: torch.dtype, x: Sequence[int], w: Sequence[int], stride: int) -> Work:
        run = partial(F.conv2d, stride=stride, padding=w[2] // 2, groups=x[1] // w[1])
        return op(run, channels_last(*x, dtype=dtype), data(*w, dtype=dtype))

    def transposed() -> Work:
        return op(partial(F.conv_transpose1d, stride=8, padding=4), data(1, 128, 1600), data(128, 64, 16))

    for mode in PASSES:
        for name, dtype, x, w, stride in [
            ("3x3", f32, (8, 64, 56, 56), (64, 64, 3, 3), 1),
            ("3x3_bf16", bf16, (8, 64, 56, 56), (64, 64, 3, 3), 1),
            ("3x3_stride", f32, (8, 128, 28, 28), (256, 128, 3, 3), 2),
            ("1x1", f32, (8, 512, 28, 28), (128, 512, 1, 1), 1),
            ("depthwise", f32, (8, 384, 14, 14), (384, 1, 3, 3), 1),
        ]:
            yield f"channels_last_{name}_{mode}", partial(convolution, dtype, x, w, stride)
    yield "1d_dilated_fwd", lambda: op(partial(F.conv1d, padding=9, dilation=3), data(1, 64, 12000), data(64, 64, 7))
    yield "1d_transposed_fwd", transposed


def layouts() -> Cases:
    def chain(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        x *= scale
        x += shift
        return x[0] * 1

    def in_place(*shape: int) -> Work:
        return op(chain, data(16, 256, 14, 14), data(*shape) * 0.25, data(*shape))

    def pool(run: Callable[[Tensor], Tensor], *shape: int) -> Callable[[], Work]:
        return lambda: op(run, channels_last(*shape))

    yield "pad_reflect_images", unary(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), 8, 64, 56, 56)
    yield "pad_reflect_signals", unary(lambda x: F.pad(x, (3, 3), "reflect"), 16, 80, 3000)
    yield "in_place_chain_channels", partial(in_place, 256, 1, 1)
    yield "in_place_chain_rows", partial(in_place, 14)
    for mode in PASSES:
        yield f"max_pool_channels_last_{mode}", pool(lambda x: F.max_pool2d(x, 3, 2, 1), 4, 64, 112, 112)
        yield f"avg_pool_channels_last_{mode}", pool(lambda x: F.avg_pool2d(x, 2), 4, 128, 56, 56)
    yield "global_avg_channels_last", pool(lambda x: F.adaptive_avg_pool2d(x, 1), 16, 2048, 7, 7)
    yield "cumsum_inner_3", unary(lambda x: x.cumsum(1), 64, 4096, 3)
    yield "cumsum_inner_12", unary(lambda x: x.cumsum(0), 65536, 12)
    yield "f64_to_bf16", lambda: op(lambda x: x.to(bf16), data(128, 3072, dtype=f64))
    yield "float8_to_float8", lambda: op(lambda x: x.to(torch.float8_e5m2), data(128, 3072, dtype=torch.float8_e4m3fn))


def statistics() -> Cases:
    yield "unique", lambda: op(torch.unique, ids(50_000, 500_000))
    yield "bincount", lambda: op(torch.bincount, ids(1000, 1_000_000))
    yield "isin", lambda: op(torch.isin, ids(50_000, 200_000), ids(50_000, 1000))
    yield "searchsorted", lambda: op(torch.searchsorted, data(10_000).sort()[0], data(200_000))
    yield "median", unary(lambda x: x.median(1)[0], 512, 1024)
    yield "quantile", unary(lambda x: x.quantile(0.9, 1), 512, 1024)
    yield "histc", unary(lambda x: x.histc(64, -2, 2), 512, 1024)
    yield "cummax", unary(lambda x: x.cummax(1)[0], 512, 1024)
    yield "logcumsumexp", unary(lambda x: x.logcumsumexp(1), 512, 1024)
    yield "nanmean", unary(lambda x: x.nanmean(1), 512, 1024)
    yield "cov", unary(torch.cov, 512, 1024)
    yield "cdist", lambda: op(torch.cdist, data(1024, 64), data(1024, 64))
    yield "cdist_l1", lambda: op(partial(torch.cdist, p=1), data(256, 64), data(256, 64))


def special() -> Cases:
    shape = (128, 3072)
    for name in ("erfc", "lgamma", "exp2"):
        yield name, unary(getattr(torch, name), *shape)
    yield "logsigmoid", unary(F.logsigmoid, *shape)
    yield "hardswish", unary(F.hardswish, *shape)
    yield "erfinv", lambda: op(torch.erfinv, data(*shape) * 0.49)
    yield "digamma", lambda: op(torch.digamma, data(*shape) + 2.5)
    yield "logaddexp", lambda: op(torch.logaddexp, data(*shape), data(*shape))
    yield "hypot", lambda: op(torch.hypot, data(*shape), data(*shape))


def losses() -> Cases:
    def shares() -> Tensor:
        return data(256, 1000) * 0.2 + 0.5

    def kl_div(x: Tensor, y: Tensor) -> Tensor:
        # The mean of the terms is the reduction that it warns of.
        return F.kl_div(x, y, reduction="sum") / x.numel()

    yield "smooth_l1_fwdbwd", lambda: op(F.smooth_l1_loss, data(256, 1000), data(256, 1000))
    yield "kl_div_fwdbwd", lambda: op(kl_div, data(256, 1000), shares())
    yield "bce_fwdbwd", lambda: op(F.binary_cross_entropy, shares(), shares())
    yield "cosine_similarity", lambda: op(F.cosine_similarity, data(256, 1000), data(256, 1000))


def linalg() -> Cases:
    def positive(*shape: int, dtype: torch.dtype = f32) -> Tensor:
        a = data(*shape, dtype=dtype)
        return a @ a.mT / shape[-1] + torch.eye(shape[-1], dtype=dtype)

    def cholesky(dtype: torch.dtype, *shape: int) -> Work:
        return op(torch.linalg.cholesky, positive(*shape, dtype=dtype))

    def solve(dtype: torch.dtype) -> Work:
        return op(torch.linalg.solve, positive(500, 500, dtype=dtype), data(500, 8, dtype=dtype))

    for label, dtype in [("f32", f32), ("f64", f64)]:
        yield f"cholesky_500_{label}", partial(cholesky, dtype, 500, 500)
        yield f"solve_500_{label}", partial(solve, dtype)
    yield "inv_500", lambda: op(torch.linalg.inv, positive(500, 500))
    yield "cholesky_2048x8x8", partial(cholesky, f32, 2048, 8, 8)
    yield "qr_512x256", unary(lambda a: torch.linalg.qr(a).Q, 512, 256)
    yield "svd_256", unary(lambda a: torch.linalg.svd(a, full_matrices=False).S, 256, 256)
    yield "eigh_256", lambda: op(lambda a: torch.linalg.eigh(a).eigenvalues, positive(256, 256))


def fft() -> Cases:
    def stft(x: Tensor, window: Tensor) -> Tensor:
        return torch.stft(x, 400, 160, window=window, return_complex=True)

    yield "complex_4096", lambda: op(torch.fft.fft, torch.complex(data(4096), data(4096)))
    yield "real_4096", unary(torch.fft.rfft, 4096)
    yield "real_64x4096", unary(torch.fft.rfft, 64, 4096)
    yield "real_2d_512", unary(torch.fft.rfft2, 512, 512)
    yield "stft_whisper", lambda: op(stft, data(480_000), torch.hann_window(400))


FAMILIES = [picks, conv, layouts, statistics, special, losses, linalg, fft]
