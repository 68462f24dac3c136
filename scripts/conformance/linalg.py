"""Solvers and decompositions, on matrices that are far from singular."""

from collections.abc import Iterator

import torch
from torch import Tensor, linalg

from .calls import Input, call, cases, refused, repeated, rough, values
from .data import DIFFERENTIABLE, NAN, random
from .record import Row


def regular(*shape: int, hermitian: bool = False, same: bool = False) -> Input:
    """Near a diagonal of 1, 2, 3 and so on, so that its singular values lie apart. `same` repeats the first matrix."""

    def matrices(dtype: torch.dtype) -> Tensor:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        x = random(shape, wide, 8, (0.1, 0.3)) * (random(shape, torch.bool, 9) * 2 - 1)
        x = (x.tril(-1) + x.tril(-1).mH if hermitian else x) + torch.eye(*shape[-2:]) * torch.arange(1, shape[-1] + 1)
        return (x[:1].expand(shape) if same else x).to(dtype).clone()

    return matrices


def swapped(dtype: torch.dtype) -> Tensor:
    """It needs pivoting."""
    return torch.tensor([[0, 2, 0.5], [1, 0.25, 0], [0.5, 0, -1.5]]).to(dtype)


SINGULAR = values([[[1, 0], [0, 1]], [[1, 2], [2, 4]]])
SQUARES = [
    call(regular(3, 3)),
    call(swapped),
    call(regular(2, 2, 2, same=True)),
    call((0, 2, 2)),
    call((2, 0, 0)),
    refused((2, 3)),
]
HERMITIAN = [
    call(regular(3, 3, hermitian=True)),
    call(regular(2, 2, 2, hermitian=True, same=True)),
    call((0, 2, 2)),
    call((0, 0)),
]
RECTANGLES = [
    call(regular(3, 3)),
    call(regular(2, 3, 2, same=True)),
    call(regular(2, 3)),
    call(regular(5, 2)),
    call(regular(2, 5)),
    call((0, 3, 2)),
    refused((3,)),
]


def solvers() -> Iterator[Row]:
    matrices = [
        call(regular(3, 3), (3, 2)),
        call(regular(2, 2), (2, 3, 2, 1)),
        call(regular(2, 1, 2, 2, same=True), repeated(3, 2, 1)),
        call(regular(2, 2), (2, 0)),
        call((0, 2, 2), (2, 1)),
        refused(regular(3, 3), (2, 2)),
    ]
    vectors = [call(swapped, (3,)), call(regular(2, 3, 3), (2, 3)), refused(SINGULAR, (2, 2, 1))]
    yield Row("linalg.solve", DIFFERENTIABLE, linalg.solve, cases(*matrices, *vectors, every=2))
    for upper in [False, True]:
        for unit in [False, True]:

            def substitute(a: Tensor, b: Tensor, upper: bool = upper, unit: bool = unit) -> Tensor:
                return linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)

            variant = ("unit_" if unit else "") + ("upper" if upper else "lower")
            yield Row(f"linalg.solve_triangular/{variant}", DIFFERENTIABLE, substitute, cases(*matrices))
    # PyTorch's gradient is not zero in the triangle that it does not read.
    yield Row("linalg.cholesky_solve", DIFFERENTIABLE, lambda a, b: torch.cholesky_solve(b, a.tril()), cases(*matrices))
    yield Row("linalg.inv", DIFFERENTIABLE, linalg.inv, cases(*SQUARES, refused(SINGULAR), every=2))
    least = cases(
        call(regular(4, 2), (4, 2)),
        call(regular(2, 3), (2,)),
        call(regular(2, 3, 2, same=True), (2, 3, 1)),
        refused((3, 2), (2, 1)),
        every=2,
    )
    yield Row("linalg.lstsq", DIFFERENTIABLE, lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution, least)
    deficient = rough(values([[1, 2], [2, 4], [0, 0]]))
    yield Row("linalg.pinv", DIFFERENTIABLE, linalg.pinv, cases(*RECTANGLES, deficient, every=2))
    yield Row(
        "linalg.pinv_with",
        DIFFERENTIABLE,
        lambda a, rtol: linalg.pinv(a, rtol=rtol),
        cases(call(regular(3, 2), rtol=0.01), rough(regular(3, 3), rtol=0.5), every=1),
    )


def svd(a: Tensor) -> list[Tensor]:
    """What does not depend on the signs of the vectors."""
    u, s, vh = linalg.svd(a, full_matrices=False)
    return [u.abs(), s, vh.abs(), u @ vh]


def eigh(a: Tensor) -> list[Tensor]:
    found, vectors = linalg.eigh(a + a.mH)
    return [found, vectors.abs()]


def decompositions() -> Iterator[Row]:
    yield Row("linalg.det", DIFFERENTIABLE, linalg.det, cases(*SQUARES, every=2))

    def slogdet(a: Tensor) -> list[Tensor]:
        sign, log = linalg.slogdet(a)
        # A real sign has the gradient 0.
        return [sign if sign.requires_grad else sign + log * 0, log]

    yield Row("linalg.slogdet", DIFFERENTIABLE, slogdet, cases(*SQUARES, every=2))
    # These two read one triangle and give a symmetric gradient, which finite differences see only through a sum.
    indefinite = refused(values([[1, 2], [2, 1]]))
    yield Row(
        "linalg.cholesky", DIFFERENTIABLE, lambda a: linalg.cholesky(a + a.mH), cases(*HERMITIAN, indefinite, every=2)
    )
    yield Row("linalg.eigh", DIFFERENTIABLE, eigh, cases(*HERMITIAN, every=2))
    yield Row("linalg.qr", DIFFERENTIABLE, linalg.qr, cases(*RECTANGLES, rough(swapped), every=2))
    yield Row("linalg.svd", DIFFERENTIABLE, svd, cases(*RECTANGLES, refused(values([[NAN, 1], [0, 1]])), every=2))
    exponents = cases(
        call((3, 3)),
        call(repeated(2, 2, 2)),
        call(values([[[0.01, 0.02], [0, -0.01]], [[0, 9], [-9, 0]]])),
        call((0, 2, 2)),
        refused((2, 3)),
    )
    yield Row("linalg.matrix_exp", DIFFERENTIABLE, linalg.matrix_exp, exponents)


def rows() -> Iterator[Row]:
    yield from solvers()
    yield from decompositions()
