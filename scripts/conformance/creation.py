"""Deterministic constructors, and casts."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from .data import (
    DIFFERENTIABLE,
    ELEMENT,
    FLOAT,
    HALF,
    INF,
    INTEGER,
    NAN,
    NUMBER,
    REAL,
    WIDE_UNSIGNED,
    edges,
    integers,
    name,
    random,
)
from .record import Case, Row


def made(
    op: str,
    dtypes: tuple[torch.dtype, ...],
    make: Callable[..., Tensor],
    calls: Callable[[torch.dtype], list[dict[str, Any]]],
) -> Row:
    """A constructor. It is recorded in the widest dtype of its kind, and rounded once."""

    def cases(dtype: torch.dtype) -> Iterator[Case]:
        return (Case([], {**settings, "dtype": name(dtype)}, may_fail=True) for settings in calls(dtype))

    def reference(dtype: str, **settings: Any) -> Tensor:
        to = getattr(torch, dtype)
        return convert(make(**settings, dtype=torch.int64 if to in INTEGER else torch.float64), to)

    return Row(op, dtypes, reference, cases, native=True)


def rounded_once(value: float, to: torch.dtype) -> float:
    """The nearest value of a half type, in exact arithmetic. PyTorch goes through float32 and rounds twice."""
    if value == 0 or not math.isfinite(value):
        return value
    info = torch.finfo(to)
    unit = Fraction(max(2.0 ** (math.frexp(value)[1] - 1), info.tiny)) * Fraction(info.eps)
    nearest = abs(round(Fraction(value) / unit) * unit)
    return math.copysign(INF if nearest > info.max else float(nearest), value)


def low_bits(value: float, to: torch.dtype) -> int:
    """A float as an integer, as x86-64 gives it. Out of range, PyTorch's answer depends on the processor."""
    bits = 32 if to in (torch.int8, torch.int16, torch.int32) else 64
    end: int = 2**64 if to == torch.uint64 else 2 ** (bits - 1)
    least: int = -(2 ** (bits - 1))
    return int(value) if math.isfinite(value) and least <= int(value) < end else least


def convert(x: Tensor, to: torch.dtype) -> Tensor:
    if x.is_complex() and to in REAL:
        x = x.real
    if x.is_floating_point() and to in INTEGER:
        return integers([low_bits(value, to) for value in x.reshape(-1).tolist()], to).reshape(x.shape)
    result = x.to(to)
    if to in HALF and x.dtype != to:
        exact = [rounded_once(value, to) for value in x.reshape(-1).tolist()]
        result.data = torch.tensor(exact, dtype=torch.float64).to(to).reshape(x.shape)
    return result


def saturated(x: Tensor, to: torch.dtype) -> Tensor:
    if to == torch.bool or x.dtype == torch.bool:
        return convert(x, to)
    if to in INTEGER:
        info = torch.iinfo(to)
        reals = (x.real if x.is_complex() else x).reshape(-1).tolist()
        limited = [0 if math.isnan(value) else int(max(info.min, min(info.max, value))) for value in reals]
        return integers(limited, to).reshape(x.shape)
    most = torch.finfo(to).max
    result = convert(x, to)
    return (
        torch.view_as_complex(torch.view_as_real(result).clamp(-most, most))
        if to.is_complex
        else result.clamp(-most, most)
    )


def cast_cases(dtype: torch.dtype) -> Iterator[Case]:
    values = edges(dtype)
    if dtype in DIFFERENTIABLE:
        hard = [
            -0.9,
            260.5,
            1026.5,
            65519,
            65520,
            2.5e9,
            -3e9,
            2**32 + 7,
            1e19,
            1 + 2**-11 + 2**-30,
            3 * 2**-25,
        ]
        values = torch.cat([values, torch.tensor(hard, dtype=torch.float64).to(dtype)])
    elif dtype in INTEGER:
        values = torch.cat([values, integers([2049, 65520, 16842753, 2**53 + 1], dtype)])
    for to in ELEMENT:
        yield Case([values], {"to": name(to)}, pointwise=True)
        if dtype in (torch.float64, torch.complex128) and to in (
            torch.float64,
            torch.complex128,
        ):
            yield Case([random([3], dtype)], {"to": name(to)}, smooth=True)


def checked_cases(dtype: torch.dtype) -> Iterator[Case]:
    for to in ("bool", "uint8", "float64"):
        yield Case(
            [torch.tensor([0, 1, 100]).to(dtype)],
            {"to": to},
            smooth=to == "float64" and dtype in FLOAT,
        )
    if dtype in NUMBER:
        yield Case(
            [torch.tensor([1, -1]).to(dtype)],
            {"to": "int8" if dtype in (torch.uint8, *WIDE_UNSIGNED) else "uint8"},
            may_fail=True,
        )


def checked(x: Tensor, to: str) -> Tensor:
    result = convert(x, getattr(torch, to))
    if to != "bool" and result.tolist() != x.tolist():
        raise ValueError("a value does not fit")
    return result


def rows() -> Iterator[Row]:
    def shapes(dtype: torch.dtype) -> list[dict[str, Any]]:
        return [{"size": size} for size in ([2, 3], [], [0, 2], [-1])]

    def fills(dtype: torch.dtype) -> list[dict[str, Any]]:
        values = [0.1, -0.0, NAN, -INF] if dtype in DIFFERENTIABLE else [1] if dtype == torch.bool else [100]
        return [{"size": [2, 1], "fill_value": value} for value in values]

    def ranges(dtype: torch.dtype) -> list[dict[str, Any]]:
        calls: list[tuple[float, float, float]] = [
            (0, 35, 1),
            (2, 11, 3),
            (9, 2, -2),
            (3, 3, 1),
            (0, 5, 0),
            (5, 0, 1),
        ]
        if dtype in FLOAT:
            calls += [(0, 1, 0.1), (1, 1.3, 0.1), (-0.5, -2, -0.25)]
        return [{"start": start, "end": end, "step": step} for start, end, step in calls]

    def spaces(dtype: torch.dtype) -> list[dict[str, Any]]:
        calls: list[tuple[float, float, int]] = [
            (0, 10, 5),
            (100, 3, 35),
            (2, 9, 1),
            (2, 9, 0),
            (4, 4, 3),
        ]
        if dtype in DIFFERENTIABLE:
            calls += [(-0.3, 0.7, 8)]
        return [{"start": start, "end": end, "steps": steps} for start, end, steps in calls]

    yield made("zeros", ELEMENT, torch.zeros, shapes)
    yield made("ones", ELEMENT, torch.ones, shapes)
    yield made("full", ELEMENT, torch.full, fills)
    yield made("arange", REAL, torch.arange, ranges)
    yield made("linspace", NUMBER, torch.linspace, spaces)
    yield made("eye", ELEMENT, torch.eye, lambda _: [{"n": n} for n in (3, 1, 0)])

    def like_cases(dtype: torch.dtype) -> Iterator[Case]:
        return (Case([random(shape, dtype)]) for shape in ([2, 3], [], [0, 2]))

    yield Row("zeros_like", ELEMENT, torch.zeros_like, like_cases)
    yield Row("ones_like", ELEMENT, torch.ones_like, like_cases)
    yield Row("full_like", ELEMENT, lambda x: torch.full_like(x, 7), like_cases)
    yield Row(
        "full_like_as",
        ELEMENT,
        lambda x: torch.full_like(x, 0.1, dtype=torch.float64),
        like_cases,
    )

    yield Row(
        "cast",
        ELEMENT,
        lambda x, to: convert(x, getattr(torch, to)),
        cast_cases,
        native=True,
    )
    yield Row(
        "cast_saturating",
        ELEMENT,
        lambda x, to: saturated(x, getattr(torch, to)),
        cast_cases,
        native=True,
    )
    yield Row("cast_checked", ELEMENT, checked, checked_cases, native=True)

    def bits(x: Tensor) -> Tensor:
        return x.contiguous().view(torch.int32 if x.dtype == torch.float32 else torch.int64)

    def bit_cases(dtype: torch.dtype) -> Iterator[Case]:
        yield Case([edges(dtype)], pointwise=True)

    yield Row("bitcast", (torch.float32, torch.float64), bits, bit_cases, native=True)
