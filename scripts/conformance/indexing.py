"""Ops that take index tensors or masks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .data import ELEMENT, INTEGER, random, sweep
from .record import Case, Row, thinned
from .shape import Shape, filled

# The shape of the tensor, the axis, the index, the shape of the source if the op has one, and whether it is refused.
Call = tuple[Shape, int, Any, Shape, bool]

SELECTS: list[Call] = [
    ((3, 2), 0, [2, 0, 2, 1], (4, 2), False),
    ((2, 3, 2), -2, [1, 1], (2, 2, 2), False),
    ((2, 3), 1, [2, 0, 0], (2, 3), False),
    ((2, 3), 1, 2, (2, 1), False),
    ((2, 3), 1, [], (2, 0), False),
    ((0, 3), 1, [1], (0, 1), False),
    ((2, 3), 1, [3], (2, 1), True),
    ((2, 3), 1, [-1], (2, 1), True),
    ((2, 3), 1, [[0, 1]], (2, 2), True),
]
GATHERS: list[Call] = [
    ((2, 3), 1, [[2, 0], [1, 2]], (2, 2), False),
    ((3, 3), 0, [[2, 0], [1, 2]], (2, 2), False),
    ((2, 2, 2), -2, [[[1, 0]], [[0, 0]]], (2, 1, 2), False),
    ((2, 3), 1, [[], []], (2, 0), False),
    ((2, 3), 1, [[3], [0]], (2, 1), True),
    ((2, 3), 1, [[-1], [0]], (2, 1), True),
    ((2, 3), 1, [[0], [0], [0]], (3, 1), True),
    ((2, 3), 1, [0], (1,), True),
]
REPEATS: list[Call] = [((2, 3), -1, [[1, 1, 0, 1], [2, 2, 2, 2]], (2, 4), False)]


def indexed(
    name: str,
    reference: Callable[..., Tensor],
    calls: Sequence[Call],
    source: bool,
    **more: Any,
) -> Row:
    def cases(dtype: torch.dtype) -> Iterator[Case]:
        for k, (shape, axis, index, source_shape, refused) in enumerate([calls[0], *calls]):
            inputs = [
                filled(shape, dtype, 0, k == 1),
                torch.tensor(index, dtype=torch.int64),
            ]
            if source:
                inputs.append(filled(source_shape, dtype, 1, False))
            # A source element that is overwritten gets a gradient all the same.
            overwrites = name == "scatter" and calls[k - 1] in REPEATS
            yield Case(
                inputs,
                {"axis": axis, **more},
                smooth=k != 1 and not (k and overwrites),
                may_fail=refused,
            )

    return Row(name, ELEMENT, reference, thinned(cases, every=3))


def index_dtype_cases(dtype: torch.dtype) -> Iterator[Case]:
    yield Case(
        [random([2, 3], torch.float64), torch.tensor([[2, 0], [1, 1]]).to(dtype)],
        smooth=True,
    )
    beyond = torch.tensor([[0, 0], [0, -1]]).to(dtype)
    yield Case([random([2, 3], torch.float64), beyond], may_fail=True)


def mask_cases(dtype: torch.dtype) -> Iterator[Case]:
    for shape, mask_shape in [
        ((3, 4), (3, 4)),
        ((2, 3, 2), (3, 1)),
        ((4,), (2, 4)),
        ((), (5,)),
        ((0, 2), (2,)),
    ]:
        yield Case([random(shape, dtype), random(mask_shape, torch.bool, 3)], smooth=True)
    yield Case([sweep(dtype), random(sweep(dtype).shape, torch.bool, 3)])
    yield Case([random([3], dtype), torch.zeros(3, dtype=torch.bool)])
    yield Case([random([3], dtype), torch.ones(2, dtype=torch.bool)], may_fail=True)


def nonzero_cases(dtype: torch.dtype) -> Iterator[Case]:
    yield Case([sweep(dtype)])
    for shape in [(2, 3, 2), (0, 2)]:
        yield Case([random(shape, torch.bool).to(dtype)])
    for value in (0, 1):
        yield Case([torch.tensor(value).to(dtype)])


def one_hot_cases(dtype: torch.dtype) -> Iterator[Case]:
    for values in ([[2, 0], [1, 2]], 1, [], [3], [-1]):
        yield Case(
            [torch.tensor(values, dtype=torch.int64).to(dtype)],
            {"classes": 3},
            may_fail=values in ([3], [-1]),
        )


def rows() -> Iterator[Row]:
    yield indexed(
        "index_select",
        lambda x, index, axis: x.index_select(axis, index),
        SELECTS,
        False,
    )
    yield indexed(
        "index_add",
        lambda x, index, source, axis: x.index_add(axis, index, source),
        SELECTS,
        True,
    )
    yield indexed("gather", lambda x, index, axis: x.gather(axis, index), GATHERS + REPEATS, False)
    yield indexed(
        "scatter",
        lambda x, index, source, axis: x.scatter(axis, index, source),
        GATHERS + REPEATS,
        True,
    )
    yield indexed(
        "scatter/number",
        lambda x, index, axis, n: x.scatter(axis, index, n),
        GATHERS[:2],
        False,
        n=1,
    )
    yield indexed(
        "scatter_add",
        lambda x, index, y, axis: x.scatter_add(axis, index, y),
        REPEATS + GATHERS,
        True,
    )

    def by_every_op(x: Tensor, index: Tensor) -> list[Tensor]:
        index = index.long()
        return [
            x.gather(1, index),
            x.index_select(1, index[1]),
            x.scatter_add(1, index, x[:, :2]),
        ]

    yield Row("gather/index_dtypes", INTEGER, by_every_op, index_dtype_cases, native=True)
    yield Row("masked_select", ELEMENT, torch.masked_select, thinned(mask_cases, every=3))
    yield Row("nonzero", ELEMENT, torch.nonzero, nonzero_cases, indices=[0])
    yield Row(
        "one_hot",
        INTEGER,
        lambda x, classes: functional.one_hot(x.long(), classes),
        one_hot_cases,
        native=True,
    )
