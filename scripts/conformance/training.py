"""Fused and special losses, scaled and grouped products, patches, bags and sampling on a grid."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .calls import Call, call, cases, longs, refused, repeated, rough, values, within
from .data import FLOAT
from .record import Row


def bad(one: Call) -> Call:
    return Call(one.inputs, one.settings, smooth=False, may_fail=True)


def projections() -> Iterator[Row]:
    def loss(x: Tensor, w: Tensor, b: Tensor, labels: Tensor, reduction: str, smoothing: float, weighs: bool) -> Tensor:
        logits = (x @ w + b).reshape(-1, w.shape[1])
        weight = torch.tensor([1, 2, 0.5], dtype=x.dtype) if weighs else None
        terms = functional.cross_entropy(
            logits, labels.flatten(), weight, ignore_index=-7, reduction=reduction, label_smoothing=smoothing
        )
        return terms.reshape(labels.shape) if reduction == "none" else terms

    def of(rows: Any, labels: Any, reduction: str = "mean", smoothing: float = 0, weighs: bool = False) -> Call:
        inputs = within(-0.5, 0.5, *rows, 2), within(-1, 1, 2, 3, seed=6), within(-0.5, 0.5, 3, seed=7), longs(labels)
        return call(*inputs, reduction=reduction, smoothing=smoothing, weighs=weighs)

    calls = [of((4,), [2, -7, 0, 1], reduction) for reduction in ["mean", "sum", "none"]]
    calls += [of((2, 2), [[2, 1], [-7, 1]], reduction, 0.25, True) for reduction in ["mean", "sum", "none"]]
    calls += [of((), 1), bad(of((2,), [-7, -7])), bad(of((0,), [])), bad(of((1,), [3])), bad(of((2,), [0]))]
    yield Row("nn.linear_cross_entropy", FLOAT, loss, cases(*calls, every=2))


def products() -> Iterator[Row]:
    def scaled(a: Tensor, b: Tensor, scale: Tensor, other: Tensor, kind: str) -> Tensor:
        dtype, scale, other = a.dtype, scale.detach().float(), other.detach().float()
        a, b = a.detach(), b.detach()
        if kind == "int8":
            return (torch._int_mm((a * 32).to(torch.int8), (b * 32).to(torch.int8)) * scale * other).to(dtype)
        a, b = a.to(torch.float8_e5m2 if kind == "e5m2" else torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        one = torch.tensor(1.0)
        return (torch._scaled_mm(a, b.t().contiguous().t(), one, one, out_dtype=torch.float32) * scale * other).to(
            dtype
        )

    calls = []
    for kind in ["e4m3", "e5m2", "int8"]:
        a, b = within(0.25, 2, 2, 16), within(-2, -0.25, 16, 8, seed=6)
        calls += [
            rough(a, b, values(0.5), values(3), kind=kind),
            rough(a, b, values([[0.5], [1.5]]), values([[1, 2, 3, 4, 0.5, 0.25, -1, 0]]), kind=kind),
            rough(within(-2, 2, 3, 2), within(-2, 2, 2, 3, seed=6), values([[0.5], [2], [1]]), values(2), kind=kind),
        ]
    calls += [refused((2, 3), (2, 3), (), (), kind="e4m3"), refused((2, 3), (3, 2), (3, 1), (), kind="e4m3")]
    yield Row("scaled_matmul", FLOAT, scaled, cases(*calls, every=2))

    def grouped(x: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(sizes.tolist()), matrices, strict=True)])

    groups = cases(
        call((5, 3), (3, 3, 2), longs([2, 0, 3])),
        call((5, 3), (3, 3, 2), longs([5, 0, 0])),
        call(repeated(7, 2), (3, 2, 3), longs([1, 4, 2])),
        call((2, 2), (4, 2, 1), longs([0, 1, 0, 1])),
        call((0, 2), (2, 2, 3), longs([0, 0])),
        refused((3, 2), (2, 2, 3), longs([1, 1])),
        refused((3, 2), (2, 2, 3), longs([4, -1])),
        refused((3, 2), (2, 3, 3), longs([2, 1])),
        every=2,
    )
    yield Row("grouped_matmul", FLOAT, grouped, groups)


def patches() -> Iterator[Row]:
    def of(x: Any, kernel: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, **more: Any) -> Call:
        return call(x, kernel_size=kernel, stride=stride, padding=padding, dilation=dilation, **more)

    columns = cases(
        of((2, 2, 3, 4), 2),
        of(repeated(2, 1, 5, 6), [2, 3], [2, 1], [1, 2], [3, 2]),
        of((2, 4, 4), 2, 2),
        of((0, 2, 3, 3), 2),
        bad(of((1, 1, 2, 2), 3)),
        bad(of((3, 3), 2)),
        bad(of((1, 1, 3, 3), 2, 0)),
    )
    yield Row("nn.unfold", FLOAT, functional.unfold, columns)
    images = cases(
        of((2, 8, 6), 2, output_size=[3, 4]),
        of(repeated(2, 6, 12), [2, 3], [2, 1], [1, 2], [3, 2], output_size=[5, 6]),
        of((4, 4), 2, 2, output_size=5),
        of((0, 4, 4), 2, output_size=3),
        bad(of((1, 4, 5), 2, output_size=3)),
        bad(of((1, 5, 4), 2, output_size=3)),
    )
    yield Row("nn.fold", FLOAT, functional.fold, images)


def bags() -> Iterator[Row]:
    def bag(weight: Tensor, ids: Tensor, mode: str, offsets: list[int], last: bool, padding: list[int]) -> Tensor:
        starts, padding_idx = torch.tensor(offsets) if offsets else None, padding[0] if padding else None
        return functional.embedding_bag(
            ids, weight, starts, mode=mode, include_last_offset=last, padding_idx=padding_idx
        )

    def of(ids: Any, mode: str, offsets: Any = (), last: bool = False, padding: Any = ()) -> Call:
        return call((5, 3), longs(ids), mode=mode, offsets=offsets, last=last, padding=padding)

    calls = []
    for mode in ["mean", "sum", "max"]:
        calls += [
            of([[0, 2, 4], [3, 3, 1]], mode),
            of([1, 2, 4, 0, 4, 3], mode, [0, 2, 2, 5]),
            of([4, 4, 1, 4, 0], mode, [0, 2, 5], True, [-1]),
        ]
    calls += [bad(of([[5]], "sum")), bad(of([1, 2], "sum")), bad(of([1, 2], "sum", [1])), bad(of([1], "sum", [0, 2]))]
    yield Row("nn.embedding_bag", FLOAT, bag, cases(*calls, every=2))
    yield Row(
        "nn.embedding_bag/weighted",
        FLOAT,
        lambda weight, ids, each: functional.embedding_bag(ids, weight, mode="sum", per_sample_weights=each),
        cases(call((4, 2), longs([[0, 2, 2], [3, 0, 1]]), (2, 3)), refused((4, 2), longs([[0, 2]]), (1, 3))),
    )


def grids() -> Iterator[Row]:
    calls = []
    for mode in ["bilinear", "nearest", "bicubic"]:
        for padding in ["zeros", "border", "reflection"]:
            for corners in [False, True]:
                settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
                calls.append(call(within(-1, 1, 2, 2, 3, 4), within(-1.7, 1.7, 2, 2, 3, 2, seed=8), **settings))
                if mode != "bicubic":
                    calls.append(call(within(-1, 1, 1, 1, 2, 3, 2), within(-1.3, 1.3, 1, 2, 1, 2, 3), **settings))
    plain = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": True}
    edges = values([[[[-1, -1], [1, 1], [0, 0.5], [7.25, -4.5]]]])
    calls += [rough((1, 1, 3, 3), edges, **{**plain, "padding_mode": mode}) for mode in ["zeros", "border"]]
    calls += [
        call((1, 1, 1, 1), (1, 2, 2, 2), **{**plain, "padding_mode": "reflection"}),
        call((0, 1, 2, 2), (0, 2, 2, 2), **plain),
        refused((1, 1, 2, 2), (2, 2, 2, 2), **plain),
        refused((1, 1, 2, 2), (1, 2, 2, 3), **plain),
        refused((1, 1, 0, 2), (1, 2, 2, 2), **plain),
        refused((1, 1, 2, 2, 2), (1, 1, 1, 1, 3), **{**plain, "mode": "bicubic"}),
    ]
    yield Row("nn.grid_sample", FLOAT, functional.grid_sample, cases(*calls))
    maps = cases(
        call((2, 2, 3), size=[2, 1, 3, 4], align_corners=False),
        call(repeated(2, 2, 3), size=[2, 1, 1, 3], align_corners=True),
        call((1, 3, 4), size=[1, 2, 2, 3, 2], align_corners=False),
        call((1, 3, 4), size=[1, 2, 3, 2, 2], align_corners=True),
        refused((1, 2, 2), size=[1, 1, 2, 2], align_corners=False),
        refused((1, 2, 3), size=[1, 1, 2, 2, 2], align_corners=False),
    )
    yield Row("nn.affine_grid", FLOAT, functional.affine_grid, maps)


def alignments() -> Iterator[Row]:
    def loss(x: Tensor, targets: Tensor, steps: list[int], lengths: list[int], **settings: Any) -> Tensor:
        """PyTorch's gradient is right only after it has passed through `log_softmax`."""
        return functional.ctc_loss(x.log_softmax(-1), targets, torch.tensor(steps), torch.tensor(lengths), **settings)

    def of(x: Any, targets: Any, steps: Any, lengths: Any, reduction: str = "mean", **more: Any) -> Call:
        settings = {"reduction": reduction, "blank": 0, "zero_infinity": False, **more}
        return call(x, longs(targets), steps=steps, lengths=lengths, **settings)

    padded = [[1, 1, 2], [3, 2, 0], [0, 0, 0]]
    calls = [of((6, 3, 4), padded, [6, 4, 3], [3, 2, 0], reduction) for reduction in ["mean", "sum", "none"]]
    calls += [
        of((5, 2, 3), [0, 1, 1, 0], [5, 3], [3, 1], "none", blank=2),
        of((4, 3), [2, 1], [4], [2], "sum"),
        of((3, 2, 3), [[1, 1, 1], [1, 2, 1]], [3, 3], [3, 3], zero_infinity=True),
        bad(of((3, 1, 3), [[1]], [4], [1])),
        bad(of((3, 1, 3), [[1]], [3], [2])),
        bad(of((3, 1, 3), [[1]], [3], [1], blank=3)),
        bad(of((3, 2, 3), [[1], [1]], [3], [1, 1])),
    ]
    yield Row("nn.ctc_loss", FLOAT, loss, cases(*calls, every=2))


def rows() -> Iterator[Row]:
    for family in [projections, products, patches, bags, grids, alignments]:
        yield from family()
