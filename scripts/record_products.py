"""Records PyTorch's products and their first and second gradients for tests/products.

Inputs are small whole numbers, so that every result is exact and can be compared in any dtype.
Run it from the repository's root.
"""

from collections.abc import Callable

import torch
from safetensors.torch import save_file

Shape = tuple[int, ...]

MATMULS: list[tuple[Shape, Shape]] = [
    ((3,), (3,)),
    ((3,), (3, 2)),
    ((2, 3), (3,)),
    ((2, 3), (3, 4)),
    ((1, 1), (1, 1)),
    ((3,), (2, 3, 4)),
    ((2, 4, 3), (3,)),
    ((2, 4, 3), (3, 5)),
    ((2, 3, 1, 3), (3, 2)),
    ((4, 3), (2, 3, 5)),
    ((2, 4, 3), (2, 3, 2)),
    ((2, 4, 3), (1, 3, 2)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((0,), (0,)),
    ((2, 0), (0, 3)),
    ((0, 4), (4, 3)),
    ((2, 3), (3, 0)),
    ((0, 2, 3), (3, 2)),
    ((0, 2, 3), (1, 3, 2)),
    ((2, 2, 0), (2, 0, 2)),
]

EINSUMS: list[tuple[str, list[Shape]]] = [
    ("ij,jk->ik", [(2, 3), (3, 4)]),
    ("ij,jk", [(2, 3), (3, 4)]),
    ("ba", [(2, 3)]),
    ("aB,Bc,cA", [(2, 3), (3, 2), (2, 4)]),
    (" i j , k j -> k i ", [(2, 3), (4, 3)]),
    ("ii", [(3, 3)]),
    ("ii->i", [(3, 3)]),
    ("iji->j", [(2, 3, 2)]),
    ("iii->i", [(3, 3, 3)]),
    ("ijij->ji", [(2, 3, 2, 3)]),
    ("ij->", [(2, 3)]),
    ("", [()]),
    (",i", [(), (3,)]),
    ("i,i", [(4,), (4,)]),
    ("i,j", [(2,), (3,)]),
    ("i,j->", [(2,), (3,)]),
    ("ij,ij->ij", [(2, 3), (2, 3)]),
    ("ij,ij->i", [(2, 3), (2, 3)]),
    ("ij,ji->", [(2, 3), (3, 2)]),
    ("bhqd,bhkd->bhqk", [(2, 2, 3, 2), (2, 2, 4, 2)]),
    ("bsd,dhk->bhsk", [(2, 3, 4), (4, 2, 3)]),
    ("abcd,dceb->ea", [(2, 3, 2, 2), (2, 2, 3, 3)]),
    ("bn,anm,bm->ba", [(2, 3), (2, 3, 4), (2, 4)]),
    ("ab,cd,bc,d->a", [(2, 3), (2, 4), (3, 2), (4,)]),
    ("i,i,i->", [(3,), (3,), (3,)]),
    ("iij,jkk->ik", [(2, 2, 3), (3, 2, 2)]),
    ("...ij,...jk", [(2, 1, 2, 3), (3, 3, 2)]),
    ("...ij->...ji", [(2, 3)]),
    ("i...j->j...", [(2, 3, 2, 2)]),
    ("...ii->...i", [(2, 3, 3)]),
    ("...i,...i->", [(2, 3), (3,)]),
    ("a...,b...", [(2, 3), (4, 1)]),
    ("i->...i", [(3,)]),
    ("ij,jk->ik", [(2, 1), (3, 4)]),
    ("ijk,jkl->il", [(2, 3, 2), (1, 2, 4)]),
    ("bij,bjk->bik", [(1, 2, 3), (2, 3, 2)]),
    ("i,i,i->i", [(1,), (3,), (1,)]),
    ("ij,jk->ik", [(2, 0), (0, 3)]),
    ("ij,jk->ik", [(2, 1), (0, 3)]),
    ("abc,cde->abde", [(0, 2, 3), (3, 2, 2)]),
    ("ii", [(0, 0)]),
]


def whole_numbers(shape: Shape) -> torch.Tensor:
    real, imaginary = torch.randint(-3, 4, (2, *shape)).double()
    return torch.complex(real, imaginary)


def record(function: Callable[..., torch.Tensor], shapes: list[Shape]) -> list[torch.Tensor]:
    """The inputs and the upstream gradient, then results for their real parts and for them."""
    inputs = [whole_numbers(shape) for shape in shapes]
    upstream = whole_numbers(tuple(function(*inputs).shape))
    tensors = [*inputs, upstream]
    for *given, weight in [[x.real for x in tensors], list(tensors)]:
        leaves = [x.clone().requires_grad_() for x in given]
        result = function(*leaves)
        loss = (result * weight).real.sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        along = torch.stack([(g * x).real.sum() for g, x in zip(first, leaves, strict=True)]).sum()
        tensors += [result, *first, *torch.autograd.grad(along, leaves)]
    return tensors


def main() -> None:
    torch.manual_seed(0)
    cases: list[tuple[str, Callable[..., torch.Tensor], list[Shape]]] = [
        *[("matmul", torch.matmul, list(shapes)) for shapes in MATMULS],
        ("dot", torch.dot, [(5,), (5,)]),
        ("outer", torch.outer, [(2,), (3,)]),
        ("outer", torch.outer, [(0,), (3,)]),
    ]
    for equation, shapes in EINSUMS:

        def einsum(*operands: torch.Tensor, equation: str = equation) -> torch.Tensor:
            return torch.einsum(equation, *operands)

        cases.append((f"einsum {equation}", einsum, shapes))

    # A case is one run of (real, imaginary) pairs, which keeps the file's header small.
    values, metadata = {}, {}
    for index, (name, function, shapes) in enumerate(cases):
        tensors = record(function, shapes)
        run = torch.cat([x.detach().cdouble().flatten() for x in tensors])
        pairs = torch.view_as_real(run)
        assert torch.equal(pairs.short().double(), pairs)
        values[f"{index:02}"] = pairs.short()
        sizes = [" ".join(map(str, x.shape)) for x in tensors[: len(shapes) + 1]]
        metadata[f"{index:02}"] = ";".join([name, *sizes])
    save_file(values, "tests/fixtures/products/torch.safetensors", metadata)


if __name__ == "__main__":
    main()
