"""The shape ops and products that are composed of others."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .calls import call, cases, longs, refused, repeated, rough, values
from .data import ELEMENT, INF, NAN, NUMBER
from .record import Row, through_bytes


def circular(x: Tensor, pads: list[int]) -> Tensor:
    """PyTorch wants a batch or channel axis."""
    return functional.pad(x[None], pads, "circular")[0]


def shapes() -> Iterator[Row]:
    moves = cases(
        call((2, 3, 4), a=[0], b=[-1]),
        call((2, 3, 4), a=[2, 0], b=[0, 1]),
        call(repeated(2, 3), a=[1], b=[0]),
        call((2, 0, 3), a=[1], b=[2]),
        refused((2, 3), a=[0, 0], b=[0, 1]),
        refused((2, 3), a=[0], b=[2]),
    )
    yield Row("movedim", ELEMENT, lambda x, a, b: x.movedim(a, b), moves)
    repeats = cases(
        call((2, 3), n=2, axis=1),
        call(repeated(2, 3), n=3, axis=0),
        call((2,), n=0, axis=0),
        call((0, 2), n=2, axis=-1),
        refused((2,), n=2, axis=1),
    )
    yield Row("repeat_interleave", ELEMENT, lambda x, n, axis: x.repeat_interleave(n, axis), repeats)
    counted = cases(
        call((2, 3), longs([2, 0, 1]), axis=1),
        call(repeated(2, 3), longs([1, 3]), axis=0),
        call((2, 3), longs([2]), axis=1),
        call((2,), longs([0, 0]), axis=0),
        refused((2,), longs([1, -1]), axis=0),
        refused((2,), longs([1, 1, 1]), axis=0),
    )
    yield Row("repeat_interleave_with", ELEMENT, lambda x, counts, axis: x.repeat_interleave(counts, axis), counted)
    special = [rough(values([NAN, -INF, -0.0]), offset=1)]
    diagonals = [call((3,), offset=0), call((2,), offset=-2), call(repeated(3, 4), offset=1), call((0,), offset=1)]
    yield Row(
        "diag",
        ELEMENT,
        lambda x, offset: x.diag(offset),
        cases(*diagonals, refused((1, 1, 1), offset=0), floats=special),
    )
    yield Row("diag_embed", ELEMENT, lambda x, offset: x.diag_embed(offset), cases(*diagonals, floats=special))
    traces = cases(call((3, 3)), call(repeated(2, 4)), call((0, 2)), refused((2, 2, 2)))
    yield Row("trace", ELEMENT, lambda x: (x.long() if x.dtype == torch.bool else x).trace(), traces, sums=True)
    grids = cases(
        call((2,), (3,), (2,)), call(repeated(2), (), (1,)), call((2,), (0,), (1,)), refused((2, 2), (1,), (1,))
    )
    yield Row("meshgrid", ELEMENT, lambda *xs: torch.meshgrid(*xs, indexing="ij"), grids)
    windows = cases(
        call((7,), axis=0, size=3, step=2),
        call((2, 5, 2), axis=1, size=2, step=1),
        call(repeated(4, 2), axis=0, size=1, step=3),
        call((2, 3), axis=-1, size=3, step=5),
        call((3,), axis=0, size=0, step=1),
        call((0, 4), axis=1, size=2, step=2),
        refused((3,), axis=0, size=4, step=1),
        refused((3,), axis=0, size=2, step=0),
    )
    yield Row("unfold", ELEMENT, lambda x, axis, size, step: x.unfold(axis, size, step), windows)
    differences = cases(call((2, 4), axis=1), call(repeated(3, 2), axis=0), call((1,), axis=0), call((2, 0), axis=1))
    yield Row("diff", NUMBER, lambda x, axis: x.diff(dim=axis), differences)
    pads = cases(
        call((4,), pads=[2, 1]),
        call((3, 4), pads=[1, 4, 3, 0]),
        call(repeated(2, 5), pads=[-1, 2]),
        call((0, 3), pads=[1, 1]),
        refused((3,), pads=[4, 0]),
    )
    yield Row("pad_circular", ELEMENT, through_bytes(circular), pads)


def products() -> Iterator[Row]:
    batches = cases(
        call((2, 2, 3), (2, 3, 2)),
        call(repeated(2, 1, 3), repeated(2, 3, 2)),
        call((2, 2, 0), (2, 0, 3)),
        refused((1, 2, 3), (2, 3, 2)),
        refused((2, 3), (3, 2)),
    )
    yield Row("bmm", NUMBER, torch.bmm, batches)
    crosses = cases(
        call((2, 3), (2, 3), axis=1),
        call((3, 1), repeated(3, 2), axis=0),
        call((0, 3), (1, 3), axis=-1),
        refused((2, 2), (2, 2), axis=1),
    )
    yield Row("cross", NUMBER, lambda a, b, axis: torch.linalg.cross(a, b, dim=axis), crosses)
    yield Row(
        "kron",
        NUMBER,
        torch.kron,
        cases(call((2, 3), (2, 2)), call((2,), repeated(2, 2)), call((), (2,)), call((0, 2), (2, 1))),
    )
    contractions = cases(
        call((2, 3, 2), (2, 3), i=[1, 2], j=[1, 0]),
        call(repeated(2, 3), (3, 2), i=[-1], j=[0]),
        call((2,), (3,), i=[], j=[]),
        call((2, 0), (0, 3), i=[1], j=[0]),
        refused((2, 3), (2, 3), i=[1], j=[0]),
    )
    yield Row("tensordot", NUMBER, lambda a, b, i, j: torch.tensordot(a, b, (i, j)), contractions)


def rows() -> Iterator[Row]:
    yield from shapes()
    yield from products()
