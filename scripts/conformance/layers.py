"""The functions of `nn` that resize, pool, normalise and compare, and attention with shared heads."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .calls import Call, call, cases, longs, mask, refused, repeated, rough, values, within
from .data import ELEMENT, FLOAT, INF
from .record import Row


def resizes() -> Iterator[Call]:
    def to(
        shape: Any, mode: str, size: Any = (), factor: Any = (), corners: bool = False, smooth: bool = False
    ) -> Call:
        return call(shape, mode=mode, size=size, factor=factor, corners=corners, antialias=smooth)

    image = (1, 2, 4, 5)
    for mode in ["bilinear", "bicubic"]:
        for corners in [False, True]:
            yield to(image, mode, [7, 3], corners=corners)
            yield to((1, 1, 9, 4), mode, [2, 6], corners=corners, smooth=True)
            yield to((1, 1, 3, 7), mode, factor=[1.7, 0.6], corners=corners)
        yield to((1, 1, 9, 7), mode, factor=[0.4], smooth=True)
        yield to((1, 1, 1, 3), mode, [2, 1], corners=True)
        yield to((1, 1, 3, 3), mode, factor=[1.1, 2])
    for mode in ["nearest", "nearest-exact", "area"]:
        yield to(image, mode, [7, 3])
        yield to(repeated(2, 1, 3, 2), mode, factor=[2])
        yield to((1, 2, 7), mode, factor=[1.6])
        yield to((1, 1, 2, 3, 2), mode, [3, 2, 2])
    yield to(repeated(2, 9, 3), "linear", [5])
    yield to((1, 1, 2, 3, 2), "trilinear", [3, 2, 3], corners=True)
    yield to((0, 2, 3, 3), "bilinear", [4])
    for bad in [to(image, "nearest", [0, 2]), to(image, "nearest", [2], corners=True)]:
        yield Call(bad.inputs, bad.settings, smooth=False, may_fail=True)


def interpolate(x: Tensor, mode: str, size: list[int], factor: list[float], corners: bool, antialias: bool) -> Tensor:
    sizes, factors = (given[0] if len(given) == 1 else given or None for given in (size, factor))
    return functional.interpolate(x, sizes, factors, mode, corners or None, antialias=antialias)


def convolutions() -> Iterator[Row]:
    def conv(
        x: Any, w: Any, bias: int, stride: Any = 1, padding: Any = 0, dilation: Any = 1, extra: Any = 0, groups: int = 1
    ) -> Call:
        return call(x, w, (bias,), stride=stride, padding=padding, dilation=dilation, extra=extra, groups=groups)

    def bad(one: Call) -> Call:
        return Call(one.inputs, one.settings, smooth=False, may_fail=True)

    calls = {
        "conv_transpose1d": [
            conv((2, 2, 4), (2, 3, 3), 3, 2, 1, extra=1),
            conv(repeated(2, 3), (2, 1, 2), 2, 3, dilation=2, groups=2),
            conv((1, 1, 3), (1, 1, 2), 1, 1, 0, 3, 2),
            conv((1, 1, 1), (1, 1, 5), 1, 3, 2, extra=2),
            conv((0, 2, 3), (2, 1, 2), 1),
            bad(conv((1, 1, 3), (1, 1, 2), 1, 2, extra=2)),
        ],
        "conv_transpose2d": [
            conv((1, 2, 3, 2), (2, 2, 4, 4), 2, 2, 1),
            conv(repeated(2, 4, 2, 3), (4, 1, 3, 2), 2, [2, 3], [1, 2], extra=[1, 2], groups=2),
            conv((2, 3, 3), (2, 1, 2, 2), 2, [1, 2], dilation=[2, 1], extra=1, groups=2),
            conv((1, 2, 2, 2), (2, 3, 1, 1), 3),
            conv((1, 2, 2, 2), (2, 1, 2, 2), 1, 2),
            conv((1, 1, 2, 2), (1, 2, 1, 1), 2, 3, extra=1),
            conv((0, 1, 2, 2), (1, 1, 2, 2), 1, 2),
            bad(conv((1, 3, 2, 2), (2, 1, 2, 2), 1)),
            bad(conv((1, 1, 2, 2), (1, 1, 2, 2), 1, 1, 2)),
        ],
        "conv3d": [
            conv((2, 2, 3, 3, 2), (2, 2, 2, 2, 2), 2, padding=1),
            conv(repeated(2, 2, 6, 2, 3), (2, 1, 2, 1, 2), 2, [2, 1, 2], [0, 0, 1], [3, 1, 1], groups=2),
            conv((1, 3, 2, 2), (2, 1, 3, 1, 2), 2),
            conv((0, 1, 2, 2, 2), (1, 1, 1, 1, 1), 1),
            bad(conv((1, 1, 2, 3, 3), (1, 1, 3, 1, 1), 1)),
            bad(conv((1, 2, 2, 3, 3), (1, 1, 1, 1, 1), 1)),
        ],
    }
    for name, listed in calls.items():

        def convolve(x: Tensor, w: Tensor, bias: Tensor, extra: Any, name: str = name, **settings: Any) -> Tensor:
            more = {} if name == "conv3d" else {"output_padding": extra}
            return getattr(functional, name)(x, w, bias, **settings, **more)

        yield Row(f"nn.{name}", FLOAT, convolve, cases(*listed))


def images() -> Iterator[Row]:
    yield Row("nn.interpolate", FLOAT, interpolate, cases(*resizes(), every=8))
    pools = {
        1: [
            call((2, 2, 7), size=[3]),
            call(repeated(2, 6), size=[2]),
            call((1, 1, 2), size=[5]),
            call((0, 2, 3), size=[2]),
        ],
        2: [
            call((1, 2, 5, 7), size=[3, 2]),
            call(repeated(2, 1, 4, 6), size=[2]),
            call((2, 3, 3), size=[1]),
            rough(values([[[1, 2, 2], [2, 0, 1], [0, 2, 2]]]), size=[2]),
            rough(values([[[INF, 2, 2, 1, 0]]]), size=[1, 4]),
            call((0, 1, 3, 3), size=[2]),
            refused((3, 3), size=[2]),
            refused((1, 1, 0, 3), size=[2]),
        ],
        3: [
            call((1, 1, 3, 4, 3), size=[2, 3, 1]),
            call(repeated(2, 2, 2, 2), size=[1]),
            call((0, 1, 2, 2, 2), size=[1, 2, 1]),
        ],
    }
    for axes, listed in pools.items():
        for name in [f"adaptive_avg_pool{axes}d", f"adaptive_max_pool{axes}d"]:

            def pool(x: Tensor, size: list[int], name: str = name) -> Tensor:
                return getattr(functional, name)(x, size[0] if len(size) == 1 else size)

            yield Row(f"nn.{name}", FLOAT, pool, cases(*listed))
    groups = cases(
        call((2, 4, 3, 2), (4,), (4,), groups=2),
        call(repeated(2, 3, 37), (3,), (3,), groups=3),
        call((3, 6), (6,), (6,), groups=1),
        call((0, 4, 2), (4,), (4,), groups=2),
        refused((2, 4, 3), (4,), (4,), groups=3),
        refused((2, 4, 3), (2,), (4,), groups=2),
    )
    yield Row("nn.group_norm", FLOAT, lambda x, w, b, groups: functional.group_norm(x, groups, w, b), groups)
    instances = cases(
        call((2, 3, 3, 2), (3,), (3,)), call(repeated(2, 2, 5), (2,), (2,)), refused((2, 3, 1), (3,), (3,))
    )
    yield Row("nn.instance_norm", FLOAT, lambda x, w, b: functional.instance_norm(x, weight=w, bias=b), instances)
    shuffles = cases(
        call((1, 8, 2, 3), n=2), call(repeated(9, 1, 2), n=3), call((0, 4, 1, 1), n=2), refused((1, 6, 2, 2), n=2)
    )

    def shuffle(x: Tensor, n: int) -> Tensor:
        """PyTorch gives an empty input a gradient of the wrong shape."""
        return functional.pixel_shuffle(x, n) if x.numel() else x.reshape(functional.pixel_shuffle(x.detach(), n).shape)

    yield Row("nn.pixel_shuffle", ELEMENT, shuffle, shuffles)
    unshuffles = cases(call((1, 2, 4, 6), n=2), call(repeated(2, 3, 3), n=3), refused((1, 1, 3, 2), n=2))
    yield Row("nn.pixel_unshuffle", ELEMENT, lambda x, n: functional.pixel_unshuffle(x, n), unshuffles)


def vectors() -> Iterator[Row]:
    short = values([[0, 0], [0.03, 0.04], [3, 4]])
    norms = cases(
        call((2, 3), p=2, axis=1),
        call(repeated(3, 2, 2), p=1, axis=0),
        rough(short, p=2, axis=-1),
        call((0, 2), p=2, axis=1),
    )
    yield Row("nn.normalize", FLOAT, lambda x, p, axis: functional.normalize(x, p, axis, 0.1), norms)
    angles = cases(
        call((2, 3), (2, 3), axis=1),
        call((2, 1, 3), repeated(2, 3), axis=-1),
        call((2, 1), (2, 3), axis=1),
        rough(short, (3, 2), axis=1),
        call((0, 2), (2,), axis=1),
        refused((2, 3), (2, 2), axis=1),
    )
    yield Row("nn.cosine_similarity", FLOAT, lambda a, b, axis: functional.cosine_similarity(a, b, axis, 0.1), angles)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, padding: Tensor, causal: bool) -> Tensor:
        hidden = padding[:, None, None] | (torch.ones(q.shape[-2], k.shape[-2]).triu(1).bool() & causal)
        return functional.scaled_dot_product_attention(q, k, v, bias.masked_fill(hidden, -INF), enable_gqa=True)

    padding = values([[0, 0, 1], [0, 1, 0], [0, 0, 0]], torch.bool)
    heads = cases(
        call((3, 6, 3, 2), (3, 2, 3, 2), (3, 2, 3, 2), (3, 1, 3, 3), padding, causal=True),
        call((3, 4, 1, 2), (3, 2, 3, 2), (3, 2, 3, 1), (4, 1, 3), padding, causal=False),
        call((3, 4, 1, 2), repeated(3, 2, 3, 2), (3, 2, 3, 1), (3,), padding, causal=True),
        call((3, 4, 2, 2), (3, 1, 3, 2), (3, 2, 3, 2), (3, 4, 2, 3), padding, causal=False),
        call((3, 2, 2, 2), (3, 1, 3, 2), (3, 1, 3, 2), (2, 3), padding, causal=False),
        call((0, 4, 2, 2), (0, 2, 3, 2), (0, 2, 3, 2), (2, 3), mask(0, 3), causal=False),
        refused((3, 4, 2, 2), (3, 3, 3, 2), (3, 3, 3, 2), (2, 3), padding, causal=False),
        every=2,
    )
    yield Row("nn.scaled_dot_product_attention/shared_heads", FLOAT, attend, heads)


def losses() -> Iterator[Row]:
    def reduced(a: Any, b: Any, **settings: Any) -> list[Call]:
        return [call(a, b, reduction=reduction, **settings) for reduction in ["mean", "sum", "none"]]

    plain = [*reduced((2, 3), (2, 3)), *reduced(repeated(2, 2), (2, 2))[:1], rough((0,), (0,), reduction="mean")]
    tie = values([1, 0.5]), values([1, 1.5])
    yield Row("nn.l1_loss", FLOAT, functional.l1_loss, cases(*plain, rough(*tie, reduction="none")))
    smooth = [Call(one.inputs, {**one.settings, "beta": 1.0}, one.smooth) for one in plain]
    smooth += [call((2, 4), (2, 4), reduction="none", beta=0.7), rough(*tie, reduction="none", beta=0.0)]
    yield Row("nn.smooth_l1_loss", FLOAT, functional.smooth_l1_loss, cases(*smooth))
    p, q = within(0.1, 0.9, 2, 3), within(0.2, 0.8, 2, 3, seed=6)
    divergences = [
        *reduced((2, 3), p, log_target=False),
        call(repeated(2, 3), p, reduction="batchmean", log_target=False),
        call((2, 3), (2, 3), reduction="batchmean", log_target=True),
        rough((0, 2), (0, 2), reduction="sum", log_target=False),
    ]
    yield Row("nn.kl_div", FLOAT, functional.kl_div, cases(*divergences))
    zeros = cases(call((3,), reduction="none"))
    yield Row(
        "nn.kl_div/zeros",
        FLOAT,
        lambda x, reduction: functional.kl_div(x, torch.tensor([0, 1, 0.5]).to(x.dtype), reduction=reduction),
        zeros,
    )
    entropies = cases(
        *reduced(p, q), rough((0,), (0,), reduction="sum"), refused(values([1.5]), values([1]), reduction="sum")
    )
    yield Row("nn.binary_cross_entropy", FLOAT, functional.binary_cross_entropy, entropies)

    def weighted(x: Tensor) -> Tensor:
        target, weight = (
            torch.tensor([[0, 1, 1], [1, 0, 0.25]], dtype=x.dtype),
            torch.tensor([1, 2, 0.5], dtype=x.dtype),
        )
        return functional.binary_cross_entropy(x, target, weight, reduction="none")

    yield Row(
        "nn.binary_cross_entropy/weight", FLOAT, weighted, cases(call(p), rough(values([[0, 1, 0.5], [0.25, 0, 0.5]])))
    )

    def nll(x: Tensor, labels: Tensor, reduction: str, weighs: bool) -> Tensor:
        weight = torch.tensor([1, 2, 0.5], dtype=x.dtype) if weighs else None
        return functional.nll_loss(x, labels, weight, ignore_index=-7, reduction=reduction)

    labels = longs([2, -7, 0, 1])
    likelihoods = cases(
        *reduced((4, 3), labels, weighs=False),
        *reduced(repeated(2, 3, 2), longs([[2, 1], [-7, 1]]), weighs=True),
        call((3,), longs(1), reduction="mean", weighs=False),
        rough(values([[-INF, 0, 1], [0, 1, 2]]), longs([-7, 1]), reduction="mean", weighs=False),
        rough((0, 3), longs([]), reduction="mean", weighs=False),
        refused((1, 3), longs([3]), reduction="mean", weighs=False),
        refused((2, 3), longs([0]), reduction="mean", weighs=False),
    )
    yield Row("nn.nll_loss", FLOAT, nll, likelihoods)


def rows() -> Iterator[Row]:
    for family in [convolutions, images, vectors, losses]:
        yield from family()
