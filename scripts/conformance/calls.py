"""Cases from lists of shapes and settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .data import random
from .record import Case, Cases, thinned

# The shape of a random tensor, or a function from the dtype to a tensor.
Input = tuple[int, ...] | Callable[[torch.dtype], Tensor]


@dataclass
class Call:
    inputs: Sequence[Input]
    settings: dict[str, Any] = field(default_factory=dict)
    smooth: bool = True
    may_fail: bool = False


def call(*inputs: Input, **settings: Any) -> Call:
    return Call(inputs, settings)


def rough(*inputs: Input, **settings: Any) -> Call:
    """At a tie, a kink or a value that is not finite."""
    return Call(inputs, settings, smooth=False)


def refused(*inputs: Input, **settings: Any) -> Call:
    return Call(inputs, settings, smooth=False, may_fail=True)


def values(data: Any, fixed: torch.dtype | None = None) -> Input:
    """These numbers, in the case's dtype unless another is `fixed`."""
    return lambda dtype: torch.tensor(data, dtype=torch.float64).to(fixed or dtype)


def longs(data: Any) -> Input:
    return values(data, torch.int64)


def mask(*shape: int) -> Input:
    return lambda _: random(shape, torch.bool, 3)


def within(low: float, high: float, *shape: int, seed: int = 5) -> Input:
    return lambda dtype: random(shape, dtype, seed, (low, high))


def repeated(*shape: int) -> Input:
    """The same along the first axis, so that the replay broadcasts it."""
    return lambda dtype: random((1, *shape[1:]), dtype, 4).expand(shape).clone()


def cases(*calls: Call, floats: Sequence[Call] = (), every: int = 4) -> Cases:
    """float32 and float64 get all `calls`, and the other dtypes take turns. `floats` are for real floats alone."""

    def made(dtype: torch.dtype) -> Iterator[Case]:
        for one in [*calls, *(floats if dtype.is_floating_point else ())]:
            inputs = [x(dtype) if callable(x) else random(x, dtype, k) for k, x in enumerate(one.inputs)]
            yield Case(inputs, dict(one.settings), smooth=one.smooth, may_fail=one.may_fail)

    return thinned(made, (torch.float32, torch.float64), every)
