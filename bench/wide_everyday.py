"""The cases of wide/src/everyday.rs in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from wide_inputs import Cases, Work, data, f32, f64, ids, op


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


FAMILIES = [picks, statistics, special, losses, linalg, fft]
