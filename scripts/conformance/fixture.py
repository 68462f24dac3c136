"""The fixture format, which tests/conformance/fixture.rs reads.

Little-endian. A file is a u16 count of tensors, the tensors, then cases until it ends.
A tensor is a dtype's index, a rank, a u16 per axis and its elements. Equal tensors are stored once.
A case is a row name, a dtype's index, settings, flags, and lists of inputs, outputs, upstream gradients and gradients.
Strings and lists start with a u8 length. Outputs and gradients are each followed by their marks.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .data import ELEMENT

COMPARE, ANY_ZERO, SKIP = 0, 1, 2


@dataclass
class Expected:
    """Values, and for each element one of COMPARE, ANY_ZERO (a zero may have either sign) and SKIP."""

    values: Tensor
    marks: Tensor


@dataclass
class Record:
    """A case with its answers. It has no outputs and is `refused` where PyTorch raises."""

    row: str
    dtype: torch.dtype
    settings: str
    inputs: Sequence[Tensor]
    smooth: bool
    pointwise: bool
    refused: bool = False
    outputs: list[Expected] = field(default_factory=list)
    upstream: list[Tensor] = field(default_factory=list)
    gradients: list[Expected] = field(default_factory=list)


def encode(records: Iterable[Record]) -> bytes:
    pool: dict[bytes, int] = {}

    def tensor(x: Tensor) -> bytes:
        flat = torch.empty(x.numel(), dtype=x.dtype).copy_(x.detach().reshape(-1))
        head = struct.pack(f"<BB{x.dim()}H", ELEMENT.index(x.dtype), x.dim(), *x.shape)
        body = flat.view(torch.uint8).numpy().tobytes() if x.numel() else b""
        return struct.pack("<H", pool.setdefault(head + body, len(pool)))

    def tensors(xs: Sequence[Tensor]) -> bytes:
        return bytes([len(xs)]) + b"".join(map(tensor, xs))

    def answers(xs: Sequence[Expected]) -> bytes:
        none = torch.zeros(0, dtype=torch.uint8)
        return bytes([len(xs)]) + b"".join(tensor(x.values) + tensor(x.marks if x.marks.any() else none) for x in xs)

    def text(string: str) -> bytes:
        return bytes([len(string)]) + string.encode("ascii")

    cases = b"".join(
        text(r.row)
        + bytes([ELEMENT.index(r.dtype)])
        + text(r.settings)
        + bytes([r.smooth | r.pointwise << 1 | r.refused << 2])
        + tensors(r.inputs)
        + answers(r.outputs)
        + tensors(r.upstream)
        + answers(r.gradients)
        for r in records
    )
    return struct.pack("<H", len(pool)) + b"".join(pool) + cases
