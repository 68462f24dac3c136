"""Python's `x[..]` with tensors, and the composed gathers and scatters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .calls import Call, call, cases, longs, mask, refused, repeated, rough, values
from .data import ELEMENT, INF, NAN, REAL, WIDE_UNSIGNED
from .record import Case, Row, Rule, Seen

# Each form gets two index tensors and a mask.
FORMS: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "i": lambda i, j, m: i,
    ":,i": lambda i, j, m: (slice(None), i),
    "...,i": lambda i, j, m: (..., i),
    "i,j": lambda i, j, m: (i, j),
    ":,i,j": lambda i, j, m: (slice(None), i, j),
    "i,:,j": lambda i, j, m: (i, slice(None), j),
    "column,j": lambda i, j, m: (i[:, None], j),
    "0,:,i": lambda i, j, m: (0, slice(None), i),
    "i0,:,j": lambda i, j, m: (i[0], slice(None), j),
    "i,1:": lambda i, j, m: (i, slice(1, None)),
    "None,i,None,j": lambda i, j, m: (None, i, None, j),
    "::2,None,...,i": lambda i, j, m: (slice(None, None, 2), None, ..., i),
    "-1,None,1:": lambda i, j, m: (-1, None, slice(1, None)),
    "m": lambda i, j, m: m,
    ":,m": lambda i, j, m: (slice(None), m),
    "m,1:": lambda i, j, m: (m, slice(1, None)),
    "m,i0": lambda i, j, m: (m, i[:1]),
    "i0,m": lambda i, j, m: (i[:1], m),
}
SHAPE, PAIRS, ANY = (3, 4, 2), longs([[-1, 0], [1, -2]]), mask(1)
MASKS = {"m": mask(3, 4), ":,m": mask(4, 2), "m,1:": mask(3), "m,i0": mask(3, 4), "i0,m": mask(4, 2)}


def picked(x: Tensor, index: Tensor, m: Tensor, form: str) -> Tensor:
    return x[FORMS[form](index[0], index[1], m)]


def put(x: Tensor, index: Tensor, m: Tensor, source: Tensor | float, form: str) -> Tensor:
    result = x.clone()
    result[FORMS[form](index[0], index[1], m)] = source
    return result


def picks() -> list[Call]:
    return [
        *(call(SHAPE, PAIRS, MASKS.get(form, ANY), form=form) for form in FORMS),
        call(SHAPE, longs([[[0, 2], [1, -1]], [[3, 0], [-4, 1]]]), ANY, form="i,j"),
        rough(SHAPE, longs([[1, -2], [0, 0]]), ANY, form="i"),
        call(repeated(*SHAPE), PAIRS, ANY, form="i,:,j"),
        call(SHAPE, longs([[], []]), ANY, form="i,j"),
        call((3, 0, 2), PAIRS, ANY, form="i,:,j"),
        call(SHAPE, PAIRS, values([0, 0, 0], torch.bool), form="m"),
        call(SHAPE, PAIRS, values(1, torch.bool), form="m"),
        call(SHAPE, PAIRS, values(0, torch.bool), form=":,m"),
        refused(SHAPE, longs([[0], [4]]), ANY, form="i,j"),
        refused(SHAPE, longs([[1], [-5]]), ANY, form="i,j"),
        refused(SHAPE, PAIRS, mask(4), form="m"),
        refused((3,), PAIRS, ANY, form="i,j"),
    ]


def puts() -> Iterator[Call]:
    for k, one in enumerate(picks()):
        x, index, m = (x(torch.float64) if callable(x) else torch.zeros(x) for x in one.inputs)
        shape = () if one.may_fail else tuple(picked(x, index, m, **one.settings).shape)
        yield Call([*one.inputs, shape[1:] if k % 3 == 2 else shape], one.settings, one.smooth, one.may_fail)
    yield call(SHAPE, PAIRS, ANY, (1, 1, 4, 1), form="i")
    yield refused(SHAPE, PAIRS, ANY, (3, 4, 2), form="i")


def spoilt_extreme(seen: Seen) -> Tensor | None:
    return None if seen.gradient_of is None else seen.result.isnan().any().expand(seen.values.shape)


def reductions() -> Iterator[Call]:
    index = longs([[0, 2, 0, 0], [1, 1, 2, 1]])
    for reduce in ["amax", "sum", "prod", "mean", "amin"]:
        for own in [False, True]:
            yield call((2, 3), index, (2, 4), axis=1, reduce=reduce, own=own)
        yield call((3, 3), longs([[0, 2], [0, 1], [2, 2]]), (3, 2), axis=0, reduce=reduce, own=False)
        yield rough(
            values([[2, 0, 1], [3, 0, 1]]), index, values([[2, 0, 2, 1], [0, 3, 0, 0]]), axis=1, reduce=reduce, own=True
        )
        yield call((2, 3), longs([[], []]), (2, 0), axis=1, reduce=reduce, own=False)
    yield call(repeated(2, 3), longs([[1, 1, 0]] * 2), repeated(2, 3), axis=1, reduce="amax", own=True)
    yield refused((2, 2), index, (2, 4), axis=1, reduce="amax", own=True)


def rows() -> Iterator[Row]:
    yield Row("index", ELEMENT, picked, cases(*picks(), every=7))
    yield Row("index_put", ELEMENT, put, cases(*puts(), every=7))
    yield Row(
        "index_put/number", ELEMENT, lambda x, index, m, form: put(x, index, m, 1, form), cases(*picks(), every=9)
    )
    yield Row("slice/new_axes", ELEMENT, lambda x: x[None, ..., None, 1:], cases(call(SHAPE), call((2,)), call((0, 2))))

    def assign(x: Tensor, y: Tensor) -> Tensor:
        result = x.clone()
        result[None, ..., None, 1:] = y
        return result

    yield Row(
        "slice_assign/new_axes",
        ELEMENT,
        assign,
        cases(call(SHAPE, (4, 1, 1)), call((3,), (2,)), refused((2, 3), (2, 2))),
    )
    along = cases(
        call((2, 3), longs([[2, 0], [1, 1]]), axis=1),
        call((2, 3), longs([[-1, 0, 2, -3]]), axis=-1),
        call((3, 1), longs([[2, 0], [1, 1]]), axis=0),
        call(repeated(2, 3), longs([[], []]), axis=1),
        refused((2, 3), longs([[0], [0], [0]]), axis=1),
        refused((2, 3), longs([0]), axis=1),
    )
    yield Row("take_along_dim", ELEMENT, lambda x, index, axis: x.take_along_dim(index, axis), along)
    scatters = cases(
        call((3, 4), mask(3, 4), (2, 6)),
        call(repeated(2, 3), values([1, 0, 1], torch.bool), repeated(2, 2)),
        call((0, 2), mask(2), (0,)),
        refused((3,), values([1, 1, 1], torch.bool), (2,)),
    )
    yield Row("masked_scatter", ELEMENT, torch.masked_scatter, scatters)
    special = [
        rough(values([1, NAN, -INF]), longs([0, 0, 1, 2]), values([NAN, 5, 2, -INF]), axis=0, reduce=reduce, own=own)
        for reduce in ["amax", "amin"]
        for own in [False, True]
    ]

    def reduced(x: Tensor, index: Tensor, source: Tensor, axis: int, reduce: str, own: bool) -> Tensor:
        return x.scatter_reduce(axis, index, source, reduce, include_self=own)

    def small(dtype: torch.dtype) -> Iterator[Case]:
        """The wide unsigned dtypes are recorded in int64, where their sums must not wrap differently."""
        for case in cases(*reductions(), floats=special, every=3)(dtype):
            if dtype in WIDE_UNSIGNED:
                case.inputs = [(x.long() & 0xFFF).to(x.dtype) for x in case.inputs]
            yield case

    yield Row("scatter_reduce", REAL, reduced, small, [Rule("statistic that is not finite", spoilt_extreme)])
