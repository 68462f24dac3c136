"""Views, joins and the other ops that only move elements."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .data import DIFFERENTIABLE, ELEMENT, INF, NAN, random
from .record import Case, Row, thinned

Shape = Sequence[int]
BLOCK, MATRIX, EMPTY = (2, 3, 2), (3, 4), (2, 0, 3)


class Refused(dict[str, Any]):
    """Settings that PyTorch refuses."""


def filled(shape: Shape, dtype: torch.dtype, seed: int, special: bool) -> Tensor:
    """Random values. Special ones start with NaN, an infinity and -0, and repeat along the first of several axes."""
    x = random(shape, dtype, seed)
    if special and dtype in DIFFERENTIABLE and x.numel() >= 3:
        x.view(-1)[:3] = torch.tensor([NAN, -INF, -0.0])
    return x[:1].expand(x.shape).clone() if special and x.dim() > 1 else x


def moves(
    name: str,
    reference: Callable[..., Any],
    *calls: tuple[Shape | Sequence[Shape], dict[str, Any]],
) -> Row:
    """Each call is a shape, or a list of shapes, with settings. The first is also made with special values."""

    def cases(dtype: torch.dtype) -> Iterator[Case]:
        for k, (shapes, settings) in enumerate([calls[0], *calls]):
            listed: Sequence[Any] = shapes if isinstance(shapes, list) else [shapes]
            inputs = [filled(shape, dtype, seed, k == 1) for seed, shape in enumerate(listed)]
            yield Case(
                inputs,
                dict(settings),
                smooth=k != 1,
                may_fail=isinstance(settings, Refused),
            )

    return Row(name, ELEMENT, reference, thinned(cases, every=6))


def views() -> Iterator[Row]:
    yield moves(
        "reshape",
        lambda x, shape: x.reshape(shape),
        (BLOCK, {"shape": [3, -1]}),
        (MATRIX, {"shape": [3, 2, 1, 2]}),
        ((), {"shape": [1, 1]}),
        ((1,), {"shape": []}),
        (EMPTY, {"shape": [0, 5]}),
        (EMPTY, {"shape": [3, -1]}),
        (EMPTY, Refused(shape=[0, -1])),
        (BLOCK, Refused(shape=[5, -1])),
        (BLOCK, Refused(shape=[-1, -1])),
    )
    yield moves(
        "reshape_as",
        lambda x, shape: x.reshape_as(torch.zeros(shape)),
        (BLOCK, {"shape": [4, 3]}),
    )
    yield moves(
        "flatten",
        lambda x, start, end: x.flatten(start, end),
        (BLOCK, {"start": 1, "end": -1}),
        (BLOCK, {"start": 0, "end": 1}),
        (BLOCK, {"start": 1, "end": 1}),
        ((), {"start": 0, "end": -1}),
        (EMPTY, {"start": 0, "end": 1}),
        (BLOCK, Refused(start=2, end=1)),
    )
    yield moves(
        "unflatten",
        lambda x, axis, sizes: x.unflatten(axis, sizes),
        (MATRIX, {"axis": -1, "sizes": [2, -1]}),
        (MATRIX, {"axis": 0, "sizes": [1, 3, 1]}),
        (EMPTY, {"axis": 1, "sizes": [4, 0]}),
        ((0, 4), {"axis": 1, "sizes": [-1, 2]}),
        (MATRIX, Refused(axis=0, sizes=[2, 2])),
    )
    yield moves(
        "squeeze",
        lambda x, axis: x.squeeze(axis),
        ((2, 1, 3), {"axis": -2}),
        ((2, 1, 3), {"axis": 0}),
        ((1,), {"axis": 0}),
        ((0, 1), {"axis": 1}),
        (MATRIX, Refused(axis=2)),
    )
    yield moves(
        "unsqueeze",
        lambda x, axis: x.unsqueeze(axis),
        *((MATRIX, {"axis": axis}) for axis in (1, -1, -3, 2)),
        ((), {"axis": 0}),
        (EMPTY, {"axis": 1}),
        (MATRIX, Refused(axis=3)),
    )
    yield moves(
        "transpose",
        lambda x, a, b: x.transpose(a, b),
        (BLOCK, {"a": 0, "b": -2}),
        (BLOCK, {"a": 1, "b": 1}),
        (EMPTY, {"a": 1, "b": 2}),
        (BLOCK, Refused(a=0, b=3)),
    )
    yield moves(
        "t",
        torch.t,
        (MATRIX, {}),
        ((3,), {}),
        ((), {}),
        ((0, 2), {}),
        (BLOCK, Refused()),
    )
    yield moves(
        "permute",
        lambda x, order: x.permute(order),
        (BLOCK, {"order": [1, -1, 0]}),
        ((), {"order": []}),
        (EMPTY, {"order": [2, 0, 1]}),
        (BLOCK, Refused(order=[0, 0, 1])),
        (BLOCK, Refused(order=[1, 0])),
    )
    yield moves(
        "expand",
        lambda x, shape: x.expand(shape),
        ((3, 1), {"shape": [2, -1, 2]}),
        ((), {"shape": [3]}),
        ((1, 2), {"shape": [0, 2]}),
        (MATRIX, Refused(shape=[3, 8])),
        (MATRIX, Refused(shape=[-1, 3, 4])),
    )
    yield moves(
        "expand_as",
        lambda x, shape: x.expand_as(torch.zeros(shape)),
        ((3, 1), {"shape": [2, 3, 2]}),
    )
    yield moves("contiguous", lambda x: x.contiguous(), (BLOCK, {}), ((), {}), (EMPTY, {}))
    yield moves("detach", torch.detach, (BLOCK, {}), ((), {}), (EMPTY, {}))
    yield moves(
        "select",
        lambda x, axis, index: x.select(axis, index),
        (BLOCK, {"axis": 1, "index": -1}),
        ((3,), {"axis": 0, "index": 1}),
        (EMPTY, {"axis": -1, "index": 2}),
        (BLOCK, Refused(axis=1, index=3)),
        (EMPTY, Refused(axis=1, index=0)),
    )
    yield moves(
        "narrow",
        lambda x, axis, start, len: x.narrow(axis, start, len),
        (MATRIX, {"axis": 1, "start": 1, "len": 2}),
        (MATRIX, {"axis": 0, "start": -2, "len": 2}),
        (MATRIX, {"axis": -1, "start": 4, "len": 0}),
        (EMPTY, {"axis": 0, "start": 1, "len": 1}),
        (MATRIX, Refused(axis=1, start=3, len=2)),
    )
    yield moves(
        "slice",
        lambda x, index, span: x[index, slice(*span)],
        *(((2, 5, 2), {"index": -1, "span": span}) for span in SPANS),
        (EMPTY, {"index": 0, "span": [0, 2, 1]}),
        (BLOCK, Refused(index=2, span=[0, 1, 1])),
        (BLOCK, Refused(index=0, span=[0, 1, 0])),
    )
    yield moves(
        "diagonal",
        lambda x, offset, a, b: x.diagonal(offset, a, b),
        *((MATRIX, {"offset": offset, "a": 0, "b": 1}) for offset in (0, 2, -1, 4, -9)),
        (BLOCK, {"offset": 1, "a": -2, "b": 0}),
        (BLOCK, {"offset": -1, "a": -2, "b": 0}),
        (EMPTY, {"offset": 0, "a": 0, "b": 2}),
        (MATRIX, Refused(offset=0, a=1, b=-1)),
    )


SPANS = [[1, 4, 1], [0, 5, 2], [-4, -1, 2], [-9, 9, 3], [3, 1, 1], [5, 9, 1]]


def joins() -> Iterator[Row]:
    yield moves(
        "cat",
        lambda *xs, axis: torch.cat(xs, axis),
        ([(2, 3), (2, 1), (2, 2)], {"axis": -1}),
        ([(1, 2, 2), (2, 2, 2)], {"axis": 0}),
        ([(0, 2), (1, 2)], {"axis": 0}),
        ([(0,), (2, 2)], {"axis": 1}),
        ([(0, 2), (0, 3)], {"axis": 1}),
        ([(3,)], {"axis": 0}),
        ([(2, 3), (3, 3)], Refused(axis=1)),
        ([(), ()], Refused(axis=0)),
    )
    yield moves(
        "stack",
        lambda *xs, axis: torch.stack(xs, axis),
        *(([(2, 3), (2, 3)], {"axis": axis}) for axis in (1, 0, -1)),
        ([(), (), ()], {"axis": 0}),
        ([(0, 2), (0, 2)], {"axis": 1}),
        ([(2,), (3,)], Refused(axis=0)),
    )
    yield moves(
        "unstack",
        lambda x, axis: x.unbind(axis),
        (BLOCK, {"axis": 1}),
        ((2,), {"axis": -1}),
        (EMPTY, {"axis": 0}),
        (EMPTY, {"axis": 1}),
    )
    yield moves(
        "split",
        lambda x, size, axis: x.split(size, axis),
        *((MATRIX, {"size": size, "axis": -1}) for size in (3, 2, 9)),
        (EMPTY, {"size": 2, "axis": 1}),
        (EMPTY, {"size": 0, "axis": 1}),
        (MATRIX, Refused(size=0, axis=0)),
    )
    yield moves(
        "split_sizes",
        lambda x, sizes, axis: x.split(sizes, axis),
        (MATRIX, {"sizes": [1, 0, 3], "axis": 1}),
        (EMPTY, {"sizes": [0, 0], "axis": 1}),
        (MATRIX, Refused(sizes=[1, 1], axis=0)),
    )
    yield moves(
        "chunk",
        lambda x, chunks, axis: x.chunk(chunks, axis),
        (MATRIX, {"chunks": 2, "axis": 0}),
        (MATRIX, {"chunks": 3, "axis": 1}),
        (MATRIX, {"chunks": 7, "axis": 0}),
        (EMPTY, {"chunks": 3, "axis": 1}),
        (MATRIX, Refused(chunks=0, axis=0)),
    )


def padded(mode: str) -> Callable[..., Tensor]:
    """PyTorch wants a batch axis in these modes, and lacks them for bool."""

    def reference(x: Tensor, pads: Shape) -> Tensor:
        return functional.pad(x.byte() if x.dtype == torch.bool else x, list(pads), mode).to(x.dtype)

    return reference


def assigned(x: Tensor, source: Tensor | float, index: int, span: Shape) -> Tensor:
    x = x.clone()
    x[index, slice(*span)] = source
    return x


def copies() -> Iterator[Row]:
    yield moves(
        "flip",
        lambda x, axes: x.flip(axes),
        *((BLOCK, {"axes": axes}) for axes in ([1], [0, -1], [])),
        (EMPTY, {"axes": [1, 2]}),
        (BLOCK, Refused(axes=[0, -3])),
    )
    yield moves(
        "roll",
        lambda x, shift, axis: x.roll(shift, axis),
        *((MATRIX, {"shift": shift, "axis": -1}) for shift in (1, -1, 0, 4, -11)),
        (BLOCK, {"shift": 2, "axis": 1}),
        (EMPTY, {"shift": 1, "axis": 1}),
    )
    yield moves(
        "repeat",
        lambda x, counts: x.repeat(counts),
        ((2, 3), {"counts": [2, 2]}),
        ((2,), {"counts": [2, 1, 3]}),
        ((), {"counts": [3]}),
        ((2, 3), {"counts": [0, 2]}),
        (EMPTY, {"counts": [1, 2, 2]}),
        (MATRIX, Refused(counts=[2])),
    )
    yield moves(
        "pad",
        lambda x, pads, value: functional.pad(x, pads, value=value),
        ((2, 3), {"pads": [1, 2, 0, 1], "value": 1}),
        (MATRIX, {"pads": [-1, 1], "value": 0}),
        (MATRIX, {"pads": [1, -2, -1, -1], "value": 1}),
        ((0, 2), {"pads": [0, 0, 1, 1], "value": 1}),
        (MATRIX, Refused(pads=[1], value=0)),
        (MATRIX, Refused(pads=[-3, -2], value=0)),
    )
    edge_pads = [
        ((1, 2, 3), {"pads": [2, 1, 1, 0]}),
        (MATRIX, {"pads": [0, 3]}),
        (MATRIX, {"pads": [-1, 2]}),
    ]
    yield moves("pad_reflect", padded("reflect"), *edge_pads, (MATRIX, Refused(pads=[4, 0])))
    yield moves("pad_replicate", padded("replicate"), *edge_pads, ((2, 1), {"pads": [3, 2]}))
    for name in ("tril", "triu"):
        yield moves(
            name,
            getattr(torch, name),
            *((MATRIX, {"diagonal": diagonal}) for diagonal in (0, 1, -1, 9, -9)),
            (BLOCK, {"diagonal": 0}),
            (EMPTY, {"diagonal": 0}),
            ((3,), Refused(diagonal=0)),
        )
    yield moves(
        "slice_assign",
        assigned,
        ([(2, 5, 2), (3, 2)], {"index": 0, "span": SPANS[0]}),
        ([(2, 5, 2), (2,)], {"index": -1, "span": SPANS[1]}),
        ([(2, 5, 2), ()], {"index": 1, "span": SPANS[2]}),
        ([(2, 5, 2), (1, 1, 2)], {"index": 1, "span": SPANS[3]}),
        ([(2, 5, 2), (0, 2)], {"index": 1, "span": SPANS[4]}),
        ([(2, 5, 2), (3,)], Refused(index=0, span=SPANS[0])),
    )
    number = {"source": 1, "index": 0, "span": SPANS[1]}
    yield moves("slice_assign/number", assigned, ((2, 5, 2), number))


def rows() -> Iterator[Row]:
    yield from views()
    yield from joins()
    yield from copies()
    sizes = [(MATRIX, {"axis": -1}), (EMPTY, {"axis": 1})]
    for row in [
        moves("size_tensor", lambda x, axis: torch.tensor(x.size(axis)), *sizes),
        moves("arange_along", lambda x, axis: torch.arange(x.size(axis)), *sizes),
    ]:
        row.indices = [0]
        yield row
