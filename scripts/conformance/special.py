"""Special functions, and the elementwise ops that guard an edge case."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .data import DIFFERENTIABLE, FLOAT, INTEGER, NUMBER, REAL, integers, random
from .elementwise import POSITIVE, UNIT, Span, like, nary_cases, number_cases, unary_cases
from .record import Case, Cases, Row, Rule, Seen


def at_a_pole(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None or not seen.case.pointwise:
        return None
    return ~torch.stack([x.isfinite() for x in [*seen.case.inputs, seen.result]]).all(0)


POLE = Rule("gradient beside an infinity", at_a_pole)


def across(*spans: Span) -> Cases:
    """The usual cases, and points in each span, for a function that is made of pieces."""

    def cases(dtype: torch.dtype) -> Iterator[Case]:
        yield from unary_cases(spans[0])(dtype)
        yield Case([torch.cat([random([12], dtype, k, span) for k, span in enumerate(spans)])], pointwise=True)

    return cases


def rpow_cases(dtype: torch.dtype) -> Iterator[Case]:
    for n in [2, 10] if dtype in INTEGER else [2, 0.3, 10000]:
        yield Case([integers(range(5), dtype) if dtype in INTEGER else random([9], dtype)], {"n": n}, pointwise=True)
    if dtype in (torch.float64, torch.complex128):
        yield Case([random([2, 2], dtype)], {"n": 1.5}, smooth=True)


def isclose_cases(dtype: torch.dtype) -> Iterator[Case]:
    yield from (replace(case, smooth=False) for case in nary_cases(2)(dtype))
    x = random([24], dtype)
    yield Case([x, x + random([24], dtype, 1, (-0.2, 0.2))], pointwise=True)


def beside_zero(seen: Seen) -> Tensor | None:
    """The slope at a subnormal number overflows, though its product with the upstream gradient may not."""
    x = seen.case.inputs[0]
    return None if seen.gradient_of is None else (x.abs() < torch.finfo(x.dtype).tiny) & (seen.values.abs() > 1e30)


def overflowed(seen: Seen) -> Tensor | None:
    return None if seen.gradient_of is None else seen.values.isinf()


def digamma(x: Tensor) -> Tensor:
    """PyTorch's loses digits just above a negative integer."""
    return torch.where(x < 0, (1 - x).digamma() - torch.pi / (torch.pi * (x - x.round())).tan(), x.digamma())


def trigamma(x: Tensor) -> Tensor:
    """PyTorch's has only ten digits, where its zeta function has all."""
    mirrored = (torch.pi / (torch.pi * (x - x.round())).sin()) ** 2 - torch.special.zeta(2, 1 - x)
    return torch.where(x < 0, mirrored, torch.special.zeta(2, x))


class Sloped(torch.autograd.Function):
    """PyTorch's values of a function, with another formula for its derivative."""

    @staticmethod
    def forward(context: Any, x: Tensor, name: str) -> Tensor:
        context.slope = {"lgamma": digamma, "digamma": trigamma}[name](x)
        return getattr(x, name)()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * context.slope, None


def hardsigmoid(x: Tensor) -> Tensor:
    """PyTorch's gradient takes 1 / 6 as a float32 in every dtype."""
    return torch.where(x.abs() < 3, (x + 3) / 6, functional.hardsigmoid(x))


def wide(name: str) -> Row:
    """PyTorch's float32 versions of these are less accurate than ours, so they are recorded in float64."""
    spans = {
        "erfc": [(-2.0, 2.0), (0.2, 0.6), (2.0, 9.0)],
        "erfinv": [UNIT, (0.99, 0.9999), (-0.01, 0.01)],
        "lgamma": [POSITIVE, (0.0, 0.7), (2.0, 9.0), (7.0, 100.0), (-9.0, 0.0)],
        "digamma": [POSITIVE, (0.0, 0.7), (2.0, 100.0), (-0.9, -0.1)],
    }[name]

    def reference(x: Tensor) -> Tensor:
        return (Sloped.apply(x.double(), name) if "gamma" in name else getattr(x.double(), name)()).to(x.dtype)

    return Row(name, FLOAT, reference, across(*spans), [POLE, Rule("gradient beside an infinity", beside_zero)])


def rows() -> Iterator[Row]:
    yield from map(wide, ["erfc", "erfinv", "lgamma", "digamma"])
    yield Row("exp2", FLOAT, torch.exp2, unary_cases())
    yield Row("logsigmoid", FLOAT, functional.logsigmoid, unary_cases(), [POLE])
    for name, op in [("hardsigmoid", hardsigmoid), ("hardswish", functional.hardswish)]:
        yield Row(name, FLOAT, op, across((-2.0, 2.0), (-4.0, 4.0)), [POLE])
    for name in ["logaddexp", "hypot", "copysign", "xlogy"]:
        op = getattr(torch, name)
        rules = [POLE, *([Rule("large gradient terms", overflowed)] if name == "hypot" else [])]
        yield Row(name, FLOAT, op, nary_cases(2, POSITIVE), rules)
        yield Row(f"{name}/number", FLOAT, lambda x, n, op=op: op(x, like(x, n)), number_cases([0.3]), rules)
    yield Row("fmod", REAL, torch.fmod, nary_cases(2, POSITIVE, divides=True), [POLE], exact=lambda a, b: a % b)
    yield Row("isclose", DIFFERENTIABLE, lambda a, b: torch.isclose(a, b, 0.1, 0.01), isclose_cases)
    yield Row("rpow", NUMBER, lambda x, n: n**x, rpow_cases)
