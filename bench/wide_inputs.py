"""The inputs of the wide benchmark's cases in PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]
Cases = Iterator[tuple[str, Callable[[], Work]]]

VOCABULARY = 50257
PERIOD = 1_000_003
PASSES = ("fwd", "fwdbwd")
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
offset = 0


@cache
def values() -> Tensor:
    """Uniform over [-2, 2), with the same bits as in wide/src/harness.rs."""
    x = torch.arange(1, PERIOD + 1)
    for _ in range(3):
        x = (x ^ (x >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return (x >> 8).float() / 4194304 - 2


def restart() -> None:
    global offset
    offset = 0


def data(*shape: int, dtype: torch.dtype = f32) -> Tensor:
    """The case's next input: both sides must draw theirs in the same order."""
    global offset
    start, offset = offset, (offset + 104_729) % PERIOD
    parts, left = [], math.prod(shape)
    while left:
        parts.append(values()[start : start + left])
        start, left = 0, left - len(parts[-1])
    return torch.cat(parts).reshape(shape).to(dtype)


def channels_last(*shape: int, dtype: torch.dtype = f32) -> Tensor:
    samples, channels, height, width = shape
    return data(samples, height, width, channels, dtype=dtype).permute(0, 3, 1, 2)


def ids(limit: int, *shape: int) -> Tensor:
    return ((data(*shape, dtype=f64) + 2) * (limit / 4)).long()


def op(run: Callable[..., Tensor], *inputs: Tensor) -> Work:
    """Runs forward; in a `_fwdbwd` case, also backward from a dense gradient to all the float inputs."""
    if torch.is_inference_mode_enabled():
        return lambda: (run(*inputs),)
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    gradient: list[Tensor] = []

    def work() -> list[Tensor]:
        for x in leaves:
            x.grad = None
        y = run(*inputs)
        if not gradient:
            gradient.append(data(*y.shape, dtype=y.dtype))
        y.backward(gradient[0])
        return [y.detach(), *(x.grad for x in leaves)]

    return work
