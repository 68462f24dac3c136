"""Elementwise ops and operators."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import rules
from .data import (
    BITWISE,
    DIFFERENTIABLE,
    ELEMENT,
    FLOAT,
    HALF,
    INF,
    INTEGER,
    NAN,
    NUMBER,
    ORDERED,
    PART,
    REAL,
    edges,
    integers,
    random,
    sweep,
)
from .record import TOP_BIT, Case, Cases, Row, through_bytes

Span = tuple[float, float]
Dtypes = Sequence[torch.dtype]
Reference = Callable[..., Any]

ANYWHERE, POSITIVE, UNIT, ABOVE_ONE = (-2.0, 2.0), (0.4, 2.0), (-0.8, 0.8), (1.3, 3.0)
BROADCASTS = [[(2, 1, 3), (2, 1), (3,)], [(), (2, 2), ()], [(0, 2), (1, 2), (1,)]]


def unary_cases(span: Span = ANYWHERE) -> Cases:
    def cases(dtype: torch.dtype) -> Iterator[Case]:
        yield Case([sweep(dtype)], pointwise=True)
        if dtype in (torch.float64, torch.complex128):
            yield Case([random([2, 3], dtype, 0, span)], smooth=True)

    return cases


def grid(axes: Sequence[Tensor]) -> list[Tensor]:
    """Every combination, with each input varying along an axis of its own."""
    stretched = [x.reshape([-1 if i == k else 1 for i in range(len(axes))]) for k, x in enumerate(axes)]
    return [x.clone() for x in torch.broadcast_tensors(*stretched)]


def nary_cases(arity: int, span: Span = ANYWHERE, divides: bool = False) -> Cases:
    def cases(dtype: torch.dtype) -> Iterator[Case]:
        values = edges(dtype)
        if arity > 2 and dtype.is_floating_point:
            values = torch.tensor([NAN, INF, -INF, -0.0, 1, 0.3][: 6 if arity == 3 else 4], dtype=dtype)
        elif arity > 2:
            values = values[::2]
        axes = [values] * arity
        if divides and dtype in INTEGER:
            yield Case([values, values], may_fail=True)
            axes[1] = values[1:]
        yield Case(grid(axes), pointwise=True)
        for shapes in BROADCASTS[: 3 if dtype in (torch.float64, torch.int32) else 1]:
            inputs = [random(shapes[k % 3], dtype, k, span) for k in range(arity)]
            yield Case(inputs, smooth=True)
        if dtype == torch.float32:
            yield Case([random([2 + k], dtype) for k in range(arity)], may_fail=True)

    return cases


def number_cases(floats: Sequence[float], whole: Sequence[int] = (3,), span: Span = ANYWHERE) -> Cases:
    def cases(dtype: torch.dtype) -> Iterator[Case]:
        numbers: Sequence[float] = [True] if dtype == torch.bool else whole if dtype in INTEGER else floats
        for n in numbers:
            yield Case([edges(dtype)], {"n": n}, pointwise=True)
            if dtype in (torch.float64, torch.complex128) and abs(n) < 10:
                yield Case([random([4], dtype, 0, span)], {"n": n}, smooth=True)

    return cases


def like(x: Tensor, n: float) -> Tensor:
    """A number as an operand of `x`. Half types arrive here as float32, whose precision a number keeps."""
    return torch.tensor(n, dtype=x.dtype)


def unary() -> Iterator[Row]:
    for name in [
        "exp",
        "expm1",
        "sin",
        "cos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "sigmoid",
    ]:
        yield Row(name, DIFFERENTIABLE, getattr(torch, name), unary_cases())
    for name in ["rsqrt", "reciprocal", "log", "log1p", "log2", "log10"]:
        yield Row(name, DIFFERENTIABLE, getattr(torch, name), unary_cases(POSITIVE))
    for name in ["tan", "asin", "acos", "atanh"]:
        yield Row(name, DIFFERENTIABLE, getattr(torch, name), unary_cases(UNIT))
    yield Row("sqrt", DIFFERENTIABLE, sqrt, unary_cases(POSITIVE))
    yield Row("acosh", DIFFERENTIABLE, torch.acosh, unary_cases(ABOVE_ONE))
    yield Row("angle", DIFFERENTIABLE, torch.angle, unary_cases())
    for name in ["floor", "ceil", "trunc", "round"]:
        yield Row(name, REAL, getattr(torch, name), unary_cases())
    for name in ["silu", "softplus", "gelu"]:
        yield Row(name, FLOAT, getattr(functional, name), unary_cases())
    yield Row(
        "gelu_tanh",
        FLOAT,
        lambda x: functional.gelu(x, approximate="tanh"),
        unary_cases(),
    )
    yield Row("erf", FLOAT, torch.erf, unary_cases())
    yield Row("relu", REAL, torch.relu, unary_cases(), exact=lambda x: x)
    yield Row("abs", NUMBER, torch.abs, unary_cases(), exact=abs)
    yield Row("sign", NUMBER, torch.sgn, unary_cases(), exact=lambda x: min(x, 1))
    for name in ["neg", "neg/operator", "neg/owned", "square", "conj", "real"]:
        yield Row(name, NUMBER, getattr(torch, name.partition("/")[0]), unary_cases())
    yield Row("imag", NUMBER, imag, unary_cases())
    for name in ["is_nan", "is_inf", "is_finite"]:
        yield Row(name, ELEMENT, getattr(torch, name.replace("_", "")), unary_cases())
    yield Row("logical_not", ELEMENT, torch.logical_not, unary_cases())
    for name in ["bitwise_not", "bitwise_not/operator"]:
        yield Row(name, BITWISE, torch.bitwise_not, unary_cases())


def sqrt(x: Tensor) -> Tensor:
    """With NumPy's real values, which are correctly rounded. PyTorch's may be one off in the last place."""
    result = x.sqrt()
    if x.is_floating_point():
        result.data.copy_(torch.from_numpy(np.sqrt(x.detach().numpy())))
    return result


def imag(x: Tensor) -> Tensor:
    """PyTorch has no `imag` of a real tensor. It is zeros, as in NumPy, with a zero gradient."""
    return x.imag if x.is_complex() else torch.where(torch.tensor(False), x, 0)


def binary(
    name: str,
    dtypes: Dtypes,
    reference: Reference,
    variants: str = "",
    span: Span = ANYWHERE,
    exact: Callable[..., int] | None = None,
    ordered: bool = False,
    compares: bool = False,
) -> Iterator[Row]:
    """The op on two tensors, with a number as its second operand, and in each of `variants`."""
    divides = name in ("floor_divide", "remainder")
    row = Row(
        name,
        dtypes,
        reference,
        nary_cases(2, span, divides),
        exact=exact,
        ordered=ordered,
    )
    yield row
    numbers = number_cases([0.1, -1e5] if name in ("mul", "div") else [0.3], span=span)
    with_number = replace(row, cases=rounded(numbers) if compares else numbers)
    flip = ordered_number if ordered else like
    yield replace(
        with_number,
        name=f"{name}/number",
        reference=lambda x, n, **more: reference(x, flip(x, n, **more)),
        exact=exact and (lambda x, n: exact(x, n)),
    )
    for variant in variants.split():
        if variant == "number_first":
            yield replace(
                with_number,
                name=f"{name}/{variant}",
                reference=lambda x, n: reference(like(x, n), x),
                exact=exact and (lambda x, n: exact(n, x)),
            )
        else:
            yield replace(row, name=f"{name}/{variant}", cases=same_shapes(row.cases))


def ordered_number(x: Tensor, n: float, rounds_to: float | None = None, flipped: bool = False) -> Tensor:
    return like(x, n + TOP_BIT if flipped else n if rounds_to is None else rounds_to)


def rounded(cases: Cases) -> Cases:
    """Comparisons round a number to a half type. Beside uint64 it has its top bit flipped too: see `Row.ordered`."""

    def with_rounding(dtype: torch.dtype) -> Iterator[Case]:
        for case in cases(dtype):
            if dtype in HALF:
                case.settings["rounds_to"] = torch.tensor(case.settings["n"], dtype=dtype).item()
            if dtype == torch.uint64:
                case.settings["flipped"] = True
            yield case

    return with_rounding


def same_shapes(cases: Cases) -> Cases:
    def kept(dtype: torch.dtype) -> Iterator[Case]:
        for case in cases(dtype):
            if case.smooth:
                case.inputs = [
                    torch.broadcast_tensors(*case.inputs)[0].clone(),
                    *case.inputs[1:],
                ]
            yield case

    return kept


def binaries() -> Iterator[Row]:
    for name in ["add", "sub", "mul"]:
        yield from binary(name, NUMBER, getattr(torch, name), "number_first owned assign")
    yield from binary("div", DIFFERENTIABLE, torch.div, "number_first owned assign", POSITIVE)
    yield from binary("floor_divide", REAL, floor_divide, "", POSITIVE, operator.floordiv)
    yield from binary("remainder", REAL, torch.remainder, "operator assign", POSITIVE, operator.mod)
    for name in ["eq", "ne"]:
        yield from binary(name, ELEMENT, getattr(torch, name), ordered=True, compares=True)
    for name in ["lt", "le", "gt", "ge", "maximum", "minimum"]:
        yield from binary(name, ORDERED, getattr(torch, name), ordered=True, compares=True)
    for name in ["clamp_min", "clamp_max"]:
        yield from binary(
            name,
            ORDERED,
            through_bytes(getattr(torch, name)),
            ordered=True,
            compares=True,
        )
    for name in ["logical_and", "logical_or", "logical_xor"]:
        yield from binary(name, ELEMENT, getattr(torch, name))
    for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
        yield from binary(name, BITWISE, getattr(torch, name), "operator assign")
    variants = "operator assign number_first"
    yield from binary("shift_left", INTEGER, torch.bitwise_left_shift, variants)
    yield from binary(
        "shift_right",
        INTEGER,
        torch.bitwise_right_shift,
        variants,
        exact=lambda x, n: x >> min(n, 64),
    )
    yield from binary("atan2", FLOAT, torch.atan2)
    yield from binary("complex", PART, torch.complex)
    yield from binary("polar", PART, torch.polar, span=POSITIVE)

    def wrapping_power(x: int, n: int) -> int:
        return pow(x, n, 2**64)

    yield Row("pow", NUMBER, torch.pow, nary_cases(2, POSITIVE), exact=wrapping_power)
    exponents = number_cases([0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7], [0, 2, 3, 5], POSITIVE)
    yield Row("pow/number", NUMBER, lambda x, n: x.pow(n), exponents)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """`torch.floor_divide` under the name that has a gradient."""
    return torch.div(a, b, rounding_mode="floor")


def with_mask(cases: Cases, at: int) -> Cases:
    def masked(dtype: torch.dtype) -> Iterator[Case]:
        for case in cases(dtype):
            inputs = list(case.inputs)
            inputs.insert(at, random(inputs[0].shape, torch.bool, 7))
            yield replace(case, inputs=inputs)

    return masked


def clamp_cases(dtype: torch.dtype) -> Iterator[Case]:
    for low, high in [(False, True)] if dtype == torch.bool else [(1, 3), (2, 2), (3, 1)]:
        values = integers(range(5), dtype) if dtype in INTEGER else sweep(dtype)
        yield Case([values], {"min": low, "max": high}, pointwise=True)
    if dtype == torch.float64:
        yield Case([random([6], dtype)], {"min": 0, "max": 1}, smooth=True)


def clamp_numbers(x: Tensor, min: float, max: float) -> Tensor:
    return x.clone() if x.dtype == torch.bool else x.clamp(min, max)


def others() -> Iterator[Row]:
    def leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
        return torch.where(x > 0, x, x * slope)

    def elu(x: Tensor, alpha: Tensor) -> Tensor:
        return torch.where(x > 0, x, alpha * x.expm1())

    def nan_to_num(x: Tensor, nan: Tensor, high: Tensor, low: Tensor) -> Tensor:
        return torch.where(x.isnan(), nan, torch.where(x == INF, high, torch.where(x == -INF, low, x)))

    def plain(dtype: torch.dtype) -> Iterator[Case]:
        yield Case([random([2, 5], dtype, k) for k in range(2)], pointwise=True, smooth=True)

    def swept(*numbers: float) -> Cases:
        return lambda dtype: (replace(c, settings={"n": n}) for n in numbers for c in unary_cases()(dtype))

    # PyTorch takes only numbers for these three, so their tensor forms are written out.
    yield Row("leaky_relu", FLOAT, leaky_relu, plain)
    yield Row("elu", FLOAT, elu, plain)
    yield Row("nan_to_num", FLOAT, nan_to_num, nary_cases(4))
    yield Row(
        "leaky_relu/number",
        FLOAT,
        lambda x, n: functional.leaky_relu(x, n),
        swept(0.01, -2),
    )
    yield Row("elu/number", FLOAT, lambda x, n: functional.elu(x, n), swept(1, 0.3))
    yield Row("nan_to_num/number", FLOAT, lambda x, n: x.nan_to_num(n, 7, -9), swept(0.5))
    yield Row("lerp", DIFFERENTIABLE, torch.lerp, nary_cases(3))

    def weighted(dtype: torch.dtype) -> Iterator[Case]:
        return (replace(case, settings={"n": n}) for n in (0, 0.3, 0.8, 1) for case in plain(dtype))

    yield Row("lerp/number", DIFFERENTIABLE, lambda a, b, n: a.lerp(b, n), weighted)
    yield Row(
        "clamp",
        ORDERED,
        through_bytes(lambda *xs: torch.clamp(*torch.broadcast_tensors(*xs))),
        nary_cases(3),
        ordered=True,
    )
    yield Row("clamp/number", ORDERED, clamp_numbers, clamp_cases)
    yield Row("if_else", ELEMENT, torch.where, with_mask(nary_cases(2), 0))
    numbers = number_cases([0.1, -INF])
    yield Row(
        "if_else/number",
        ELEMENT,
        lambda mask, x, n: torch.where(mask, like(x, n), x),
        with_mask(numbers, 0),
    )
    yield Row(
        "masked_fill",
        ELEMENT,
        lambda x, mask, value: torch.where(mask, value, x),
        with_mask(nary_cases(2), 1),
    )
    yield Row(
        "masked_fill/number",
        ELEMENT,
        lambda x, mask, n: x.masked_fill(mask, n),
        with_mask(numbers, 1),
    )


def rows() -> Iterator[Row]:
    for row in [*unary(), *binaries(), *others()]:
        yield replace(row, rules=rules.of(row.name.partition("/")[0]))
