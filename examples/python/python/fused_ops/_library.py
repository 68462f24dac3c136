"""Makes a `torch.library` op of a native one, with gradients of any order and what `torch.compile` needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _native

NAMESPACE = "fused_ops"

Shape = Callable[..., Sequence[int]]


def broadcast(*inputs: torch.Tensor) -> Sequence[int]:
    return torch.broadcast_shapes(*(x.shape for x in inputs))


def register(native: _native.Op, *inputs: str, shape: Shape = broadcast) -> Any:
    """`inputs` names the op's tensors, and `shape` gives its result's shape from them."""
    name = f"{NAMESPACE}::{native.name}"
    schema = f"({', '.join(f'Tensor {input}' for input in inputs)}) -> Tensor"
    op = torch.library.custom_op(name, lambda *tensors: run(native, tensors, [])[0], mutates_args=(), schema=schema)
    op.register_fake(lambda *tensors: floats(tensors)[0].new_empty(shape(*tensors)))

    # One op serves every order: `splits` has the number of arguments of each order below.
    @torch.library.custom_op(f"{name}_backward", mutates_args=())
    def backward(tensors: list[torch.Tensor], splits: list[int]) -> list[torch.Tensor]:
        return run(native, tensors, splits)

    backward.register_fake(lambda tensors, splits: [x.new_empty(x.shape) for x in floats(tensors[: splits[-1]])])

    def save(ctx: Any, tensors: Sequence[torch.Tensor], splits: list[int]) -> None:
        ctx.save_for_backward(*tensors)
        ctx.splits = [*splits, len(tensors)]

    def gradients(ctx: Any, upstream: list[torch.Tensor]) -> list[torch.Tensor | None]:
        tensors = ctx.saved_tensors
        found = iter(backward([*tensors, *upstream], ctx.splits))
        return [next(found) if x.is_floating_point() else None for x in tensors]

    op.register_autograd(
        lambda ctx, upstream: tuple(gradients(ctx, [upstream])),
        setup_context=lambda ctx, inputs, output: save(ctx, inputs, []),
    )
    backward.register_autograd(
        lambda ctx, upstream: (gradients(ctx, upstream), None),
        setup_context=lambda ctx, inputs, output: save(ctx, *inputs),
    )
    return op


def floats(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x for x in tensors if x.is_floating_point()]


def run(native: _native.Op, tensors: Sequence[torch.Tensor], splits: list[int]) -> list[torch.Tensor]:
    card = next((x.device for x in tensors if x.is_cuda), None)
    if card is None:
        return [torch.from_dlpack(result) for result in native([borrow(x, None) for x in tensors], splits)]
    with torch.cuda.device(card):
        stream = torch.cuda.current_stream().cuda_stream
        return [torch.from_dlpack(result) for result in native([borrow(x, stream) for x in tensors], splits)]


def borrow(x: torch.Tensor, stream: int | None) -> _native.Tensor:
    # DLPack has no place for a gradient, nor for a negation that PyTorch has only noted.
    return _native.Tensor(x.detach().resolve_neg(), stream)
