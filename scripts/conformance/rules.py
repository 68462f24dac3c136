"""Where PyTorch's answer for an elementwise op is an accident. docs/from-pytorch.md gives each rule's reason."""

import torch
from torch import Tensor

from .record import Rule, Seen


def all_finite(*tensors: Tensor) -> Tensor:
    return torch.stack([x.isfinite() for x in tensors]).all(0)


def complex_gradient(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None or not seen.case.pointwise:
        return None
    if not (seen.values.is_complex() or seen.result.is_complex()):
        return None
    return ~all_finite(*seen.case.inputs, seen.result, seen.values)


def complex_special_value(seen: Seen) -> Tensor | None:
    if seen.gradient_of is not None or not seen.case.pointwise or not seen.values.is_complex():
        return None
    return seen.values.isnan() & ~all_finite(*seen.case.inputs)


def complex_power_of_zero(seen: Seen) -> Tensor | None:
    if not seen.case.pointwise or not seen.values.is_complex() or len(seen.case.inputs) < 2:
        return None
    base, exponent = seen.case.inputs
    return (base == 0) & ((exponent == 0) | ~exponent.isfinite())


def below_the_cut(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None or not seen.values.is_complex():
        return None
    z = seen.case.inputs[0]
    return (z.imag == 0) & z.imag.signbit() & (z.real < 1)


def inverse_root(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None or seen.case.settings.get("n") != -0.5 or seen.values.is_complex():
        return None
    x = seen.case.inputs[0]
    return x.signbit() & ((x == 0) | x.isinf())


def no_magnitude(seen: Seen) -> Tensor | None:
    if seen.gradient_of != 0 or not seen.case.pointwise:
        return None
    magnitude, limits = seen.case.inputs[0], torch.finfo(seen.values.dtype)
    return (magnitude < limits.tiny) | (magnitude == limits.max)


def rounded_exponent(seen: Seen) -> Tensor | None:
    n = seen.case.settings.get("n")
    if seen.gradient_of is None or n is None or seen.values.dtype != torch.float32 or float(torch.tensor(n)) == n:
        return None
    size = seen.case.inputs[0].log().abs()
    return size.isfinite() & (size > 16)


SPECIAL = Rule("complex special value", complex_special_value)
BY_OP = {
    "add": [SPECIAL],
    "sub": [SPECIAL],
    "expm1": [SPECIAL],
    "log1p": [SPECIAL],
    "sin": [SPECIAL],
    "sinh": [SPECIAL],
    "acosh": [SPECIAL, Rule("below the cut", below_the_cut)],
    "pow": [
        SPECIAL,
        Rule("complex power of zero", complex_power_of_zero),
        Rule("inverse root", inverse_root),
        Rule("rounded exponent", rounded_exponent),
    ],
    "polar": [Rule("polar magnitude", no_magnitude)],
}


def of(op: str) -> list[Rule]:
    return [
        Rule("complex gradient that is not finite", complex_gradient),
        *BY_OP.get(op, []),
    ]
