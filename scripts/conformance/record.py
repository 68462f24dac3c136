"""Runs one case in PyTorch."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .data import DIFFERENTIABLE, ELEMENT, HALF, WIDE_UNSIGNED, integers, upstream
from .fixture import ANY_ZERO, COMPARE, SKIP, Expected, Record

TOP_BIT = -(2**63)


@dataclass
class Case:
    inputs: Sequence[Tensor]
    settings: dict[str, Any] = field(default_factory=dict)
    # Far from every kink and pole, so that finite differences hold.
    smooth: bool = False
    # The inputs have one shape and each element stands alone, so the replay may rearrange them.
    pointwise: bool = False
    # If PyTorch raises, so must we. Any other case that raises stops the script.
    may_fail: bool = False


Cases = Callable[[torch.dtype], Iterable[Case]]


def thinned(cases: Cases, full: Sequence[torch.dtype] = (torch.float64,), every: int = 4) -> Cases:
    """All the cases for the dtypes in `full`. The others get the first, and take turns at the rest."""

    def some(dtype: torch.dtype) -> Iterable[Case]:
        turn = ELEMENT.index(dtype)
        return [case for k, case in enumerate(cases(dtype)) if dtype in full or k == 0 or (k + turn) % every == 0]

    return some


@dataclass
class Seen:
    """What a rule looks at: one output or one gradient, with the case that gave it."""

    case: Case
    result: Tensor
    values: Tensor
    # The input whose gradient `values` is, or None for an output.
    gradient_of: int | None


@dataclass
class Rule:
    """Marks elements at which PyTorch's answer is an accident. docs/from-pytorch.md lists the rules by name."""

    name: str
    where: Callable[[Seen], Tensor | None]
    mark: int = SKIP


@dataclass
class Row:
    """An op. Half types are recorded in float32 and rounded once; uint16 to uint64, which PyTorch lacks, in int64."""

    name: str
    dtypes: Sequence[torch.dtype]
    # Takes a case's inputs, and its settings by keyword.
    reference: Callable[..., Any]
    cases: Cases
    rules: Sequence[Rule] = ()
    # The op only compares and moves elements, so uint64 keeps its order in int64 with the top bit flipped.
    ordered: bool = False
    # For uint64, the op on Python's integers.
    exact: Callable[..., int] | None = None
    # The outputs that are int64 whatever the dtype.
    indices: Sequence[int] = ()
    # Narrow integers give int64.
    sums: bool = False
    # The reference takes and returns every dtype as it is.
    native: bool = False


def record(row: Row, dtype: torch.dtype, case: Case, excluded: Counter[str]) -> Record:
    settings = " ".join(f"{key}={written(value)}" for key, value in case.settings.items())
    smooth = case.smooth and not any(x.dtype in (*HALF, torch.float32, torch.complex64) for x in case.inputs)
    found = Record(row.name, dtype, settings, case.inputs, smooth, case.pointwise)
    try:
        outputs, found.upstream, gradients = evaluate(row, dtype, case, strided if case.pointwise else torch.clone)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        if not case.may_fail or isinstance(error, NotImplementedError):
            raise RuntimeError(f"{row.name} {dtype} {settings}") from error
        found.refused, found.smooth = True, False
        return found

    others: Sequence[Tensor | None] = [None] * (len(outputs) + len(gradients))
    if case.pointwise and dtype in DIFFERENTIABLE:
        wide_outputs, _, wide_gradients = evaluate(row, dtype, case, tiled)
        others = [x[0] for x in wide_outputs + wide_gradients]
    tracked = [i for i, x in enumerate(case.inputs) if x.dtype in DIFFERENTIABLE]
    for k, (values, other) in enumerate(zip(outputs + gradients, others, strict=True)):
        seen = Seen(
            case,
            outputs[0],
            values,
            None if k < len(outputs) else tracked[k - len(outputs)],
        )
        marks = torch.full(values.shape, COMPARE, dtype=torch.uint8)
        for rule in [*([] if other is None else two_paths(other)), *row.rules]:
            where = rule.where(seen)
            if where is not None:
                fresh = where & (marks < rule.mark)
                excluded[rule.name] += int(fresh.sum())
                marks[fresh] = rule.mark
        (found.outputs if seen.gradient_of is None else found.gradients).append(Expected(values, marks))
    return found


def through_bytes(reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For ops that PyTorch lacks on bool."""

    def on_bytes(*inputs: Tensor, **settings: Any) -> Tensor:
        if inputs[0].dtype != torch.bool:
            return reference(*inputs, **settings)
        result = reference(*(x.byte() for x in inputs), **settings)
        return result.bool() if result.dtype == torch.uint8 else result

    return on_bytes


def written(setting: object) -> str:
    if isinstance(setting, list | tuple):
        return ",".join(map(written, setting))
    return str(int(setting) if isinstance(setting, bool) else setting)


def strided(x: Tensor) -> Tensor:
    """A copy that takes PyTorch's scalar loops."""
    return torch.stack([x, x], -1)[..., 0]


def tiled(x: Tensor) -> Tensor:
    """Enough copies that the first takes PyTorch's vector loops."""
    return torch.stack([x] * 8)


def two_paths(other: Tensor) -> list[Rule]:
    def differs(seen: Seen) -> Tensor:
        a, b = seen.values.to(torch.complex128), other.to(torch.complex128)
        same = (a.real == b.real) | (a.real.isnan() & b.real.isnan())
        same &= (a.imag == b.imag) | (a.imag.isnan() & b.imag.isnan())
        return ~(same | (a.isfinite() & ((a - b).abs() <= 1e-2 * a.abs())))

    def zero_differs(seen: Seen) -> Tensor | None:
        if seen.gradient_of is not None or not other.is_floating_point():
            return None
        return (other == 0) & (other.signbit() != seen.values.signbit())

    return [Rule("two paths", differs), Rule("two paths", zero_differs, ANY_ZERO)]


def evaluate(
    row: Row, dtype: torch.dtype, case: Case, place: Callable[[Tensor], Tensor]
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The outputs, an upstream gradient per differentiable output, and a gradient per differentiable input."""
    if dtype == torch.uint64 and row.exact is not None:
        stretched = torch.broadcast_tensors(*case.inputs)
        columns = zip(*(x.reshape(-1).tolist() for x in stretched), strict=True)
        exact = integers([row.exact(*column, **case.settings) for column in columns], dtype)
        return [exact.reshape(stretched[0].shape)], [], []

    flip = TOP_BIT if row.ordered and dtype == torch.uint64 else 0
    converts = not row.native

    def widen(x: Tensor) -> Tensor:
        if converts and x.dtype in WIDE_UNSIGNED:
            return x.to(torch.int64) ^ flip
        return x.float() if converts and x.dtype in HALF else x

    def narrow(x: Tensor, is_index: bool = False) -> Tensor:
        if converts and dtype in WIDE_UNSIGNED and x.dtype == torch.int64 and not is_index:
            return x if row.sums and dtype != torch.uint64 else (x ^ flip).to(dtype)
        return x.to(dtype) if converts and dtype in HALF and x.dtype == torch.float32 else x

    inputs = [place(widen(x)).requires_grad_(x.dtype in DIFFERENTIABLE) for x in case.inputs]
    result = row.reference(*inputs, **case.settings)
    results: list[Tensor] = [result] if isinstance(result, Tensor) else list(result)
    outputs = [narrow(y.detach().resolve_conj().resolve_neg(), k in row.indices) for k, y in enumerate(results)]
    reached = [k for k, y in enumerate(results) if y.requires_grad]
    if not reached:
        return outputs, [], []
    shapes = [case.inputs[0].shape if case.pointwise else y.shape for y in outputs]
    seeds = [upstream(shapes[k], outputs[k].dtype, k) for k in reached]
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(
        [results[k] for k in reached],
        leaves,
        [place(widen(seed)) for seed in seeds],
        materialize_grads=True,
    )
    return (
        outputs,
        seeds,
        [narrow(g.detach().resolve_conj().resolve_neg()) for g in gradients],
    )
