"""Dtype classes and seeded inputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

NAN, INF = math.nan, math.inf

BOOL = (torch.bool,)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
INTEGER = (
    torch.uint8,
    *WIDE_UNSIGNED,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)
HALF = (torch.float16, torch.bfloat16)
PART = (torch.float32, torch.float64)
FLOAT = HALF + PART
COMPLEX = (torch.complex64, torch.complex128)
DIFFERENTIABLE = FLOAT + COMPLEX
REAL = INTEGER + FLOAT
NUMBER = INTEGER + DIFFERENTIABLE
ORDERED = BOOL + REAL
BITWISE = BOOL + INTEGER
ELEMENT = BOOL + NUMBER


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def integers(values: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The low bits of each value."""
    return torch.from_numpy(np.array([v % 2**64 for v in values], dtype=np.uint64).astype(name(dtype)))


def random(
    shape: Sequence[int],
    dtype: torch.dtype,
    seed: int = 0,
    span: tuple[float, float] = (-2, 2),
) -> Tensor:
    """Floats in `span`, or integers of the whole range. Equal arguments give equal tensors, which are stored once."""
    source = np.random.RandomState(seed)
    count = math.prod(shape)
    if dtype == torch.bool:
        values = torch.from_numpy(source.uniform(size=count) < 0.5)
    elif dtype in INTEGER:
        values = integers(source.randint(0, 2**64, count, dtype=np.uint64).tolist(), dtype)
    elif dtype.is_complex:
        values = torch.from_numpy(source.uniform(*span, count) + 1j * source.uniform(*span, count)).to(dtype)
    else:
        values = torch.from_numpy(source.uniform(*span, count)).to(dtype)
    return values.reshape(tuple(shape))


def upstream(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """A random gradient that is nowhere near zero."""
    signs = random(shape, torch.bool, 200 + seed) * 2 - 1
    return random(shape, dtype, 100 + seed, (0.5, 1.5)) * signs


def edges(dtype: torch.dtype) -> Tensor:
    """The values at which ops go wrong, few enough to take every pair of them."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGER:
        info = torch.iinfo(dtype)
        top = 2 ** (info.bits - 1)
        return integers([0, 1, -1, 2, 3, -7, 100, info.bits - 1, info.bits, top - 1, top], dtype)
    if dtype.is_complex:
        values = [
            0,
            1,
            -2,
            1j,
            0.3 + 0.4j,
            -1.7 - 2.6j,
            complex(INF, 1),
            complex(1, NAN),
        ]
        return torch.tensor(values, dtype=dtype)
    limits = torch.finfo(dtype)
    reals = [
        NAN,
        INF,
        -INF,
        0.0,
        -0.0,
        1,
        -1,
        0.5,
        2,
        -3,
        0.1,
        -7.3,
        limits.tiny / 4,
        limits.max,
    ]
    return torch.tensor(reals, dtype=dtype)


def sweep(dtype: torch.dtype) -> Tensor:
    """The edges and more, for an op of one tensor."""
    if dtype.is_complex:
        parts = [NAN, INF, -INF, 0.0, -0.0, 1, 0.5, -2]
        more = torch.tensor([complex(re, im) for re in parts for im in parts], dtype=dtype)
        return torch.cat([more, random([8], dtype)])
    if dtype.is_floating_point:
        ties = [-0.5, 1.5, 2.5, -2.5]
        more = torch.tensor(
            [*ties, 1e-5, -1e-3, 0.99, 9, 19.5, 20, 20.5, -20.5, 80, -110, 3e7],
            dtype=dtype,
        )
        return torch.cat([edges(dtype), more, random([7], dtype)])
    return torch.cat([edges(dtype), random([5], dtype)])
