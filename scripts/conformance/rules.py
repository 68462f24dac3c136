"""The named rules for elementwise ops."""

import torch
from torch import Tensor

from .data import HALF
from .record import Rule, Seen


def complex_gradient(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None or not seen.case.pointwise:
        return None
    if not (seen.values.is_complex() or seen.result.is_complex()):
        return None
    return ~torch.stack([x.isfinite() for x in [*seen.case.inputs, seen.result, seen.values]]).all(0)


COMPLEX_GRADIENT = Rule("complex gradient that is not finite", complex_gradient)


def of(op: str) -> list[Rule]:
    return [COMPLEX_GRADIENT]
