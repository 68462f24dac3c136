"""Order statistics, searches, counts and distances."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .calls import Input, call, cases, longs, refused, repeated, rough, values
from .data import DIFFERENTIABLE, FLOAT, INF, INTEGER, NAN, ORDERED, REAL, random
from .record import Row, Rule, Seen, through_bytes

TIES = values([[3, 1, 3, 0], [1, 1, 2, 3]])
SPECIAL = values([[1, NAN, 2, NAN], [-INF, 0, INF, INF], [-INF, -INF, 1, 2]])


def spoilt(seen: Seen) -> Tensor | None:
    """Each row of the input gives one row of the result."""
    if seen.gradient_of is None or seen.result.isfinite().all():
        return None
    return ~seen.result.isfinite().reshape(len(seen.values), -1).all(1, keepdim=True).expand(seen.values.shape)


def is_large(seen: Seen) -> Tensor | None:
    return None if seen.gradient_of is None else seen.case.inputs[0].abs() > 100


SPOILT = Rule("statistic that is not finite", spoilt)


def unique(extra: int | None) -> Callable[[Tensor], list[Tensor]]:
    """PyTorch's `unique` has no gradient, so its values are looked up at their first places."""

    def reference(x: Tensor) -> list[Tensor]:
        found = torch.unique(x.detach(), return_inverse=True, return_counts=True)
        first = torch.tensor([found[1].flatten().tolist().index(k) for k in range(len(found[0]))], dtype=torch.int64)
        return [x.flatten()[first], *([] if extra is None else [found[extra]])]

    return reference


def over(op: Callable[..., Any]) -> Callable[..., Tensor]:
    def reference(x: Tensor, axes: Any, keep: bool) -> Tensor:
        return op(x) if axes == "all" else op(x, dim=axes, keepdim=keep)

    return reference


def median(x: Tensor, dim: list[int] | None = None, keepdim: bool = False) -> Tensor:
    return x.median() if dim is None else x.median(dim[0], keepdim).values


def ascending(*shape: int) -> Input:
    def table(dtype: torch.dtype) -> Tensor:
        x = random(shape, dtype, 7)
        return torch.from_numpy(np.sort((x.float() if dtype == torch.bfloat16 else x).numpy())).to(dtype)

    return table


def ranks() -> Iterator[Row]:
    distinct = cases(
        rough(TIES),
        call((2, 3)),
        rough(repeated(3, 2)),
        call((0, 2)),
        call(()),
        floats=[rough(values([INF, 1, -INF, INF]))],
    )
    yield Row("unique", ORDERED, unique(None), distinct, ordered=True)
    yield Row("unique_inverse", ORDERED, unique(1), distinct, ordered=True, indices=[1])
    yield Row("unique_counts", ORDERED, unique(2), distinct, ordered=True, indices=[1])
    medians = cases(
        call((3, 4), axes=[1], keep=False),
        call((5, 2, 2), axes=[0], keep=True),
        call(repeated(2, 7), axes=[-1], keep=False),
        call((2, 3), axes="all", keep=False),
        rough(TIES, axes="all", keep=False),
        call((0, 3), axes=[1], keep=False),
        refused((2, 0), axes=[1], keep=False),
        floats=[rough(SPECIAL, axes=[1], keep=False)],
    )
    yield Row("median", REAL, over(median), medians, [SPOILT], ordered=True)
    quantiles = cases(
        call((3, 6), q=[0.3], axes=[1], keep=False),
        call((5, 2), q=[0, 0.6, 1], axes=[0], keep=True),
        call(repeated(2, 5), q=[0.9, 0.1], axes=[-1], keep=False),
        call((2, 3), q=[0.5], axes="all", keep=False),
        rough(values([[1, NAN, 2, 0], [3, 1, 2, 0]]), q=[0.4], axes=[1], keep=False),
        refused((2, 0), q=[0.5], axes=[1], keep=False),
        refused((2,), q=[1.5], axes=[0], keep=False),
    )

    def quantile(x: Tensor, q: list[float], axes: Any, keep: bool) -> Tensor:
        shares = q[0] if len(q) == 1 else torch.tensor(q, dtype=x.dtype)
        return x.quantile(shares, None if axes == "all" else axes[0], keep)

    yield Row("quantile", FLOAT, quantile, quantiles)
    running = [
        call((2, 9), axis=1),
        call((5, 2, 2), axis=0),
        rough(TIES, axis=-1),
        call(repeated(2, 3), axis=1),
        call((2, 0), axis=1),
    ]
    for name in ["cummax", "cummin"]:
        calls = cases(*running, floats=[rough(SPECIAL, axis=1)])
        yield Row(name, ORDERED, lambda x, axis, name=name: getattr(x, name)(axis), calls, ordered=True, indices=[1])
    far = [rough(values([[-900, -901, 0, 800, 799]]), axis=1), rough(SPECIAL, axis=1)]
    yield Row(
        "logcumsumexp",
        FLOAT,
        lambda x, axis: x.logcumsumexp(axis),
        cases(*running, *far),
        [SPOILT, Rule("large gradient terms", is_large)],
    )


def searches() -> Iterator[Row]:
    tables = cases(
        rough(values([0, 1, 1, 1, 3]), values([[1, 0, 2], [3, 4, 1]])),
        rough(ascending(7), repeated(2, 3)),
        rough(ascending(2, 4), (2, 5)),
        rough(ascending(3), ()),
        rough((0,), (2,)),
        rough(ascending(3), (0, 2)),
        refused(ascending(2, 4), (3, 1)),
        floats=[rough(values([-INF, 0, 1, INF]), SPECIAL)],
    )
    for name, right in [("searchsorted", False), ("searchsorted_right", True)]:

        def search(table: Tensor, x: Tensor, right: bool = right) -> Tensor:
            return torch.searchsorted(
                *(y.byte() if y.dtype == torch.bool else y for y in (table, x)), right=right
            ).long()

        yield Row(name, ORDERED, search, tables, ordered=True, indices=[0])
    members = cases(
        rough(TIES, values([[3, 7], [0, 3]])),
        rough(repeated(2, 3), repeated(1, 2)),
        rough(TIES, (0,)),
        rough((0, 2), (3,)),
        floats=[rough(SPECIAL, values([NAN, INF, -0.0]))],
    )
    yield Row("isin", ORDERED, through_bytes(torch.isin), members, ordered=True)
    counts = cases(
        rough(values([3, 1, 3, 0]), n=0),
        rough(values([2, 2]), n=5),
        rough((0,), n=2),
        refused(values([[1]]), n=0),
        every=2,
    )
    yield Row("bincount", INTEGER, lambda x, n: x.long().bincount(minlength=n), counts, native=True)
    weighted = cases(
        call(longs([3, 1, 3, 0]), (4,), n=0), call(longs([2, 2]), repeated(2), n=4), refused(longs([1, -1]), (2,), n=0)
    )

    def weigh(x: Tensor, weights: Tensor, n: int) -> Tensor:
        """PyTorch's `bincount` has no gradient, which `index_add` supplies."""
        result = torch.zeros_like(x.bincount(weights.detach(), n)).index_add(0, x, weights)
        assert result.allclose(x.bincount(weights.detach(), n))
        return result

    yield Row("bincount_with", FLOAT, weigh, weighted)
    histograms = cases(
        rough((4, 9), bins=5, low=-1, high=1.5),
        rough(TIES, bins=3, low=0, high=0),
        rough(repeated(3, 5), bins=4, low=0, high=0),
        rough(values([2, 2]), bins=3, low=0, high=0),
        rough(SPECIAL, bins=2, low=0, high=2),
        rough((0, 2), bins=2, low=0, high=1),
        refused(SPECIAL, bins=2, low=0, high=0),
        refused((3,), bins=2, low=1, high=0),
    )
    yield Row("histc", FLOAT, lambda x, bins, low, high: x.detach().histc(bins, low, high), histograms)


def samples() -> Iterator[Row]:
    gaps = values([[1, NAN, 2.5], [NAN, NAN, NAN], [-1, 0.5, 3]])
    sums = cases(
        call((2, 3), axes=[1], keep=False),
        rough(gaps, axes=[0], keep=True),
        rough(gaps, axes="all", keep=False),
        call(repeated(2, 3, 2), axes=[0, -1], keep=False),
        rough((2, 0), axes=[1], keep=False),
        rough(gaps, axes=[1], keep=False),
        every=2,
    )
    yield Row("nansum", FLOAT, over(torch.nansum), sums)
    yield Row("nanmean", FLOAT, over(torch.nanmean), sums, [SPOILT])
    yield Row(
        "cov",
        DIFFERENTIABLE,
        torch.cov,
        cases(call((3, 5)), call((4,)), call(repeated(2, 3)), call((1, 3)), call((0, 3)), refused((2, 2, 2))),
    )
    distances = cases(
        call((3, 2), (4, 2), p=2),
        call((2, 1, 2, 3), repeated(2, 2, 3), p=1),
        call((2, 3), (2, 3), p=3),
        call((2, 3), (2, 3), p=INF),
        call((26, 8), (2, 8), p=2),
        rough(TIES, TIES, p=2),
        call((0, 3), (2, 3), p=2),
        refused((2, 3), (2, 2), p=2),
    )
    yield Row("cdist", FLOAT, lambda a, b, p: torch.cdist(a, b, p), distances)


def rows() -> Iterator[Row]:
    yield from ranks()
    yield from searches()
    yield from samples()
