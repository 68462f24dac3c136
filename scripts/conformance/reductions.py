"""Reductions, scans, softmax and sorting."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .data import DIFFERENTIABLE, ELEMENT, FLOAT, INF, NAN, ORDERED, random
from .record import Case, Cases, Row, Rule, Seen, thinned, through_bytes

Axes = Sequence[int] | str
FULL = (torch.float32, torch.float64)


def awkward(dtype: torch.dtype) -> Tensor:
    """Rows with ties and zeros and, for floats, with NaN and infinities."""
    rows: list[list[float]] = [
        [2, 2, 1],
        [1, 3, 1],
        [1, 1, 1],
        [0, 3, 2],
        [2, 0, 0],
        [0, 0, 0],
    ]
    if dtype in FLOAT:
        rows += [
            [-0.0, -0.0, -0.0],
            [1, NAN, 2],
            [NAN, INF, NAN],
            [-1, INF, 1],
            [1, -INF, 2],
            [INF, -INF, 1],
        ]
        rows += [[-INF, -INF, -INF], [INF, 2, INF]]
    values = torch.tensor(rows).to(dtype)
    return values * (0.6 + 0.8j) if dtype.is_complex else values


def repeated(dtype: torch.dtype) -> Tensor:
    return random([1, 4], dtype).repeat(3, 1)


def reduction_cases(dtype: torch.dtype) -> Iterator[Case]:
    def case(x: Tensor, axes: Axes, keep: bool = False, **flags: bool) -> Case:
        return Case([x], {"axes": axes, "keep": keep}, **flags)

    yield case(awkward(dtype), [1])
    block = random([2, 3, 2], dtype)
    yield case(block, "all", smooth=True)
    yield case(random([2, 35], dtype), [-1])
    yield case(random([3, 17], dtype), [0])
    yield case(block, [1], True, smooth=True)
    yield case(block, [-1, 0], smooth=True)
    yield case(block, [0, 1], True)
    yield case(awkward(dtype).T, [0])
    yield case(random([67], dtype), "all")
    yield case(repeated(dtype), [0])
    yield case(repeated(dtype), [1])
    yield case(random([], dtype), "all")
    yield case(random([2], dtype), [])
    for axes in ([0], [1], "all"):
        yield case(random([0, 2], dtype), axes, may_fail=True)
    if dtype == torch.float32:
        yield case(block, [3], may_fail=True)
        yield case(block, [0, -3], may_fail=True)


def over(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`reduce` takes the last axis. The axes are merged into that one, in order; with none, it has size 1."""

    def reference(x: Tensor, axes: Axes, keep: bool, **more: Any) -> Tensor:
        listed = list(range(x.dim())) if isinstance(axes, str) else axes
        chosen = sorted(range(x.dim())[axis] for axis in listed)
        rest = [axis for axis in range(x.dim()) if axis not in chosen]
        merged = x.permute(rest + chosen).unsqueeze(-1).flatten(len(rest))
        result = reduce(merged, dim=-1, **more)
        return result.reshape([1 if axis in chosen else size for axis, size in enumerate(x.shape)]) if keep else result

    return reference


def axis_cases(dtype: torch.dtype) -> Iterator[Case]:
    yield Case([awkward(dtype)], {"axis": 1})
    for axis in (0, 1, -1):
        yield Case([random([2, 3, 2], dtype)], {"axis": axis}, smooth=True)
    yield Case([random([2, 35], dtype)], {"axis": 1})
    yield Case([random([3, 17], dtype)], {"axis": 0})
    yield Case([awkward(dtype).T], {"axis": 0})
    yield Case([repeated(dtype)], {"axis": 0})
    yield Case([repeated(dtype)], {"axis": 1})
    yield Case([random([2, 1], dtype)], {"axis": 1})
    for axis in (0, 1):
        yield Case([random([0, 2], dtype)], {"axis": axis})
    if dtype == torch.float32:
        yield Case([random([2], dtype)], {"axis": 1}, may_fail=True)


def recurrence_cases(dtype: torch.dtype) -> Iterator[Case]:
    def case(shape: list[int], factors: list[int], axis: int, smooth: bool = False) -> Case:
        return Case([random(shape, dtype), random(factors, dtype, 1, (-0.9, 0.9))], {"axis": axis}, smooth)

    for axis in (0, 1, -1):
        yield case([2, 3, 2], [2, 3, 2], axis, smooth=True)
    yield case([2, 35], [35], 1)
    yield case([17, 3], [3], 0)
    yield case([2, 1], [2, 1], 1)
    yield case([0, 2], [0, 2], 1)
    yield Case([random([6, 3], dtype), awkward(dtype)[:6]], {"axis": 1})


def recurrence(x: Tensor, a: Tensor, axis: int, reverse: bool) -> Tensor:
    """PyTorch has no such op, so this steps along the axis."""
    totals, factors = (list(each.unbind(axis)) for each in torch.broadcast_tensors(x, a))
    order = list(range(len(totals)))[:: -1 if reverse else 1]
    for before, i in pairwise(order):
        totals[i] = factors[i] * totals[before] + totals[i]
    return torch.stack(totals, axis)


def varied(cases: Cases, key: str, values: Sequence[object]) -> Cases:
    """Each case with each value of one more setting."""
    return lambda dtype: (
        replace(case, settings={**case.settings, key: value}) for value in values for case in cases(dtype)
    )


def close_cases(dtype: torch.dtype) -> Iterator[Case]:
    x = random([2, 3], dtype)
    yield Case([x, x.clone()])
    yield Case([x, x.flip(0)])
    yield Case([random([0, 2], dtype)] * 2)
    yield Case([repeated(dtype), repeated(dtype)[:1]])
    if dtype in DIFFERENTIABLE:
        for a, b in [
            (NAN, NAN),
            (INF, INF),
            (INF, -INF),
            (0.0, -0.0),
            (1, 1.0625),
            (1, 1.25),
            (1, INF),
            (0, 2**-7),
        ]:
            yield Case([torch.tensor([a], dtype=dtype), torch.tensor([b], dtype=dtype)])


def sort(x: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=axis, descending=descending, stable=True)
    return values, indices


def topk(x: Tensor, axis: int, k: int) -> tuple[Tensor, Tensor]:
    """The start of a stable sort, since `torch.topk` leaves the order of ties open."""
    values, indices = sort(x, axis, descending=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


def nan_by_division(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None:
        return None
    return seen.values.isnan() & ~seen.case.inputs[0].isfinite().all(seen.case.settings["axis"], keepdim=True)


def gradient_of_no_number(seen: Seen) -> Tensor | None:
    if seen.gradient_of is None:
        return None
    axes, x = seen.case.settings["axes"], seen.case.inputs[0]
    merged = range(x.dim()) if axes == "all" else [axis % x.dim() for axis in axes]
    kept = [1 if axis in merged else size for axis, size in enumerate(x.shape)]
    return ~seen.result.isfinite().reshape(kept).expand(x.shape)


NAN_BY_DIVISION = Rule("cumprod beside an infinity", nan_by_division)
NO_NUMBER = Rule("statistic that is not finite", gradient_of_no_number)


def rows() -> Iterator[Row]:
    cases = thinned(reduction_cases, FULL, 3)
    yield Row("sum", ELEMENT, over(torch.sum), cases, sums=True)
    yield Row("prod", ELEMENT, over(torch.prod), cases, sums=True)
    yield Row("max", ORDERED, over(torch.amax), cases, ordered=True)
    yield Row("min", ORDERED, over(torch.amin), cases, ordered=True)
    for name in ("argmax", "argmin"):
        yield Row(
            name,
            ORDERED,
            over(through_bytes(getattr(torch, name))),
            cases,
            ordered=True,
            indices=[0],
        )
    yield Row("all", ELEMENT, over(lambda x, dim: x.all(dim).bool()), cases)
    yield Row("any", ELEMENT, over(lambda x, dim: x.any(dim).bool()), cases)
    for name in ("mean", "logsumexp", "std"):
        yield Row(name, DIFFERENTIABLE, over(getattr(torch, name)), cases)
    yield Row("var", DIFFERENTIABLE, over(torch.var), cases, [NO_NUMBER])
    yield Row("norm", DIFFERENTIABLE, over(torch.linalg.vector_norm), cases)
    corrected = thinned(varied(reduction_cases, "correction", [0, 2.5]), every=7)
    yield Row("var_with", DIFFERENTIABLE, over(torch.var), corrected, [NO_NUMBER])
    yield Row("std_with", DIFFERENTIABLE, over(torch.std), corrected)
    orders = thinned(varied(reduction_cases, "ord", [1, 0, 0.5, 3, -1.5, INF, -INF]), every=7)
    yield Row("norm_p", DIFFERENTIABLE, over(torch.linalg.vector_norm), orders, [NO_NUMBER])

    cases = thinned(axis_cases, FULL, 3)
    yield Row("cumsum", ELEMENT, lambda x, axis: x.cumsum(axis), cases, sums=True)
    yield Row(
        "cumprod",
        ELEMENT,
        lambda x, axis: x.cumprod(axis),
        cases,
        [NAN_BY_DIVISION],
        sums=True,
    )
    for name, reverse in [("recurrence", False), ("recurrence_reverse", True)]:
        yield Row(name, DIFFERENTIABLE, partial(recurrence, reverse=reverse), thinned(recurrence_cases, FULL, 3))
    yield Row("softmax", FLOAT, lambda x, axis: x.softmax(axis), axis_cases)
    yield Row("log_softmax", FLOAT, lambda x, axis: x.log_softmax(axis), axis_cases)
    for name, descending in [("sort", False), ("sort_descending", True)]:
        yield Row(
            name,
            ORDERED,
            partial(sort, descending=descending),
            cases,
            ordered=True,
            indices=[1],
        )
    firsts = thinned(
        varied(
            lambda dtype: [replace(c, may_fail=True) for c in axis_cases(dtype)],
            "k",
            [2, 0],
        )
    )
    yield Row("topk", ORDERED, topk, firsts, ordered=True, indices=[1])

    yield Row("equal", ELEMENT, lambda a, b: torch.tensor(a.equal(b)), close_cases)
    yield Row(
        "allclose",
        DIFFERENTIABLE,
        lambda a, b: torch.tensor(a.allclose(b, rtol=0.1, atol=0.01)),
        close_cases,
    )
