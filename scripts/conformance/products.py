"""matmul, dot, outer and einsum."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .data import FLOAT, INF, NAN, NUMBER, random
from .record import Case, Cases, Row, thinned
from .shape import Shape

MATMULS: list[list[Shape]] = [
    [(2, 3), (3, 4)],
    [(3,), (3,)],
    [(3,), (3, 2)],
    [(2, 3), (3,)],
    [(3,), (2, 3, 2)],
    [(2, 2, 3), (3,)],
    [(2, 2, 3), (3, 2)],
    [(2, 3), (2, 3, 2)],
    [(2, 1, 2, 3), (3, 3, 1)],
    [(1, 17), (17, 3)],
    [(7, 2), (2, 17)],
    [(2, 0), (0, 3)],
    [(0, 4), (4, 3)],
    [(0, 2, 3), (3, 2)],
    [(0,), (0,)],
]
EINSUMS: list[tuple[str, list[Shape]]] = [
    ("ij,jk->ik", [(2, 3), (3, 4)]),
    ("ij,kj", [(2, 3), (4, 3)]),
    ("ba", [(2, 3)]),
    ("ii", [(3, 3)]),
    ("iij->ji", [(2, 2, 3)]),
    ("ij->", [(2, 3)]),
    ("i,i->i", [(3,), (3,)]),
    ("i,j->ji", [(3,), (2,)]),
    (",i", [(), (3,)]),
    ("bhqd,bhkd->bhqk", [(2, 1, 2, 3), (2, 1, 2, 3)]),
    ("...ij,...jk->...ik", [(2, 1, 2, 3), (2, 3, 1)]),
    ("i...->...", [(2, 3, 2)]),
    ("...i->i", [(2, 3, 2)]),
    ("ij,ij->j", [(1, 3), (2, 3)]),
    ("ij,jk->ik", [(2, 1), (3, 2)]),
    ("bi,oij,bj->bo", [(2, 3), (2, 3, 2), (2, 2)]),
    ("aB,Bc", [(2, 3), (3, 2)]),
    ("ij,jk->ik", [(2, 0), (0, 3)]),
    ("ij,jk->ik", [(0, 2), (2, 3)]),
]
BAD_EINSUMS: list[tuple[str, list[Shape]]] = [
    ("ij,jk->ik", [(2, 3), (2, 3)]),
    ("ij->k", [(2, 3)]),
    ("ij->ii", [(2, 3)]),
    ("ii", [(2, 3)]),
    ("i", [(2, 3)]),
    ("i,j", [(2,)]),
]


def operands(shapes: Sequence[Shape], dtype: torch.dtype) -> list[Tensor]:
    return [random(shape, dtype, seed, (-1, 1)) for seed, shape in enumerate(shapes)]


def product_cases(good: Sequence[Sequence[Shape]], bad: Sequence[Sequence[Shape]]) -> Cases:
    def cases(dtype: torch.dtype) -> Iterator[Case]:
        for shapes in good:
            yield Case(operands(shapes, dtype), smooth=True)
        yield Case([x[:1].expand(x.shape).clone() for x in operands(good[0], dtype)])
        if dtype in FLOAT:
            for special in (NAN, INF):
                a, b = operands(good[0], dtype)
                a.view(-1)[0], b.view(-1)[0] = special, 0
                yield Case([a, b])
        for shapes in bad:
            yield Case(operands(shapes, dtype), may_fail=True)

    return thinned(cases, (torch.float32, torch.float64), 3)


def einsum_cases(dtype: torch.dtype) -> Iterator[Case]:
    for call in EINSUMS + BAD_EINSUMS:
        yield Case(
            operands(call[1], dtype),
            {"equation": call[0]},
            smooth=True,
            may_fail=call in BAD_EINSUMS,
        )


def einsum(*xs: Tensor, equation: str) -> Tensor:
    """Integers wrap in their own dtype; PyTorch widens them when an equation happens to call `sum`."""
    if xs[0].is_floating_point() or xs[0].is_complex():
        return torch.einsum(equation, *xs)
    return torch.einsum(equation, *(x.long() for x in xs)).to(xs[0].dtype)


def rows() -> Iterator[Row]:
    bad: list[list[Shape]] = [[(2, 3), (2, 3)], [(), (2,)], [(2, 2, 3), (3, 3, 2)]]
    yield Row("matmul", NUMBER, torch.matmul, product_cases(MATMULS, bad))
    vectors: list[list[Shape]] = [[(3,), (3,)], [(35,), (35,)], [(0,), (0,)]]
    yield Row("dot", NUMBER, torch.dot, product_cases(vectors, [[(2,), (3,)], [(2, 2), (2,)]]))
    vectors = [[(3,), (2,)], [(0,), (2,)]]
    yield Row("outer", NUMBER, torch.outer, product_cases(vectors, [[(2, 2), (2,)]]))
    yield Row("einsum", NUMBER, einsum, thinned(einsum_cases))
