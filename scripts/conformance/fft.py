"""Fourier transforms, windows and frequencies."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fft

from .calls import call, cases, refused, repeated, within
from .data import DIFFERENTIABLE, ELEMENT, FLOAT, PART
from .record import Case, Row


def transforms() -> Iterator[Row]:
    lines = [
        call((2, 6), axis=-1),
        call((7, 2), axis=0),
        call(repeated(2, 3, 2), axis=1),
        call((1,), axis=0),
        call((37,), axis=0),
        refused((2, 0), axis=1),
    ]
    planes = [call((2, 3, 4), axes=[-2, -1]), call(repeated(2, 2, 3), axes=[2, 0]), refused((2, 2), axes=[0, 0])]
    for name in ["fft", "ifft", "rfft"]:
        dtypes = FLOAT if name == "rfft" else DIFFERENTIABLE
        yield Row(
            f"fft.{name}", dtypes, lambda x, axis, name=name: getattr(fft, name)(x, dim=axis), cases(*lines, every=2)
        )
        yield Row(
            f"fft.{name}n",
            dtypes,
            lambda x, axes, name=name: getattr(fft, f"{name}n")(x, dim=axes),
            cases(*planes, every=2),
        )
    halves = [call((2, 4), n=n, axis=-1) for n in (6, 7, 3, 10, 1)] + [
        call(repeated(3, 2), n=4, axis=0),
        refused((2,), n=0, axis=0),
    ]
    yield Row("fft.irfft", DIFFERENTIABLE, lambda x, n, axis: fft.irfft(x, n, axis), cases(*halves, every=1))
    half_planes = cases(call((3, 3), n=4, axes=[0, 1]), call(repeated(2, 2, 3), n=3, axes=[2, 1]), every=1)
    yield Row("fft.irfftn", DIFFERENTIABLE, lambda x, n, axes: fft.irfftn(x, [x.shape[axes[0]], n], axes), half_planes)
    shifts = cases(call((5,), axes=[0]), call(repeated(2, 3), axes=[0, 1]), call((0, 3), axes=[-1]))
    for name in ["fftshift", "ifftshift"]:
        yield Row(f"fft.{name}", ELEMENT, lambda x, axes, name=name: getattr(fft, name)(x, axes), shifts)


def short_time() -> Iterator[Row]:
    def stft(x: Tensor, window: Tensor, n: int, hop: int, center: bool, reflect: bool, normalized: bool) -> Tensor:
        return torch.stft(
            x,
            n,
            hop,
            len(window),
            window,
            center,
            "reflect" if reflect else "constant",
            normalized,
            return_complex=True,
        )

    def framed(
        x: Any, taps: int, n: int, hop: int, center: bool = True, reflect: bool = True, normalized: bool = False
    ) -> Any:
        return call(x, within(0.3, 1, taps), n=n, hop=hop, center=center, reflect=reflect, normalized=normalized)

    signals = [
        framed((13,), 6, 6, 2),
        framed(repeated(2, 9), 2, 5, 3, reflect=False),
        framed((9,), 4, 4, 1, False, normalized=True),
    ]
    too_short = refused((3,), (8,), n=8, hop=2, center=True, reflect=True, normalized=False)
    yield Row("fft.stft", FLOAT, stft, cases(*signals, too_short, every=2))

    def istft(parts: Tensor, window: Tensor, n: int, hop: int, center: bool, normalized: bool, length: int) -> Tensor:
        return torch.istft(
            torch.complex(*parts), n, hop, len(window), window, center, normalized, length=length or None
        )

    spectra = cases(
        call((2, 4, 5), within(0.5, 1, 6), n=6, hop=2, center=True, normalized=False, length=0),
        call(repeated(2, 2, 3, 3), within(0.5, 1, 4), n=5, hop=2, center=True, normalized=True, length=5),
        call((2, 3, 3), within(0.5, 1, 4), n=4, hop=3, center=False, normalized=False, length=12),
        refused((2, 5, 3), within(0.5, 1, 4), n=8, hop=4, center=False, normalized=False, length=0),
    )
    yield Row("fft.istft", PART, istft, spectra)


def tables() -> Iterator[Row]:
    def each(**settings: Any) -> Any:
        return lambda dtype: [Case([], {"n": n, "dtype": str(dtype)[6:], **settings}) for n in (0, 1, 6, 7)]

    for name in ["hann", "hamming", "blackman", "bartlett"]:

        def window(n: int, dtype: str, name: str = name) -> list[Tensor]:
            make = getattr(torch, f"{name}_window")
            return [make(n, periodic, dtype=torch.float64).to(getattr(torch, dtype)) for periodic in (True, False)]

        yield Row(f"fft.{name}_window", FLOAT, window, each(), native=True)
    for name in ["fftfreq", "rfftfreq"]:

        def frequencies(n: int, dtype: str, name: str = name) -> Tensor:
            return getattr(fft, name)(n + 1, 0.1, dtype=torch.float64).to(getattr(torch, dtype))

        yield Row(f"fft.{name}", FLOAT, frequencies, each(), native=True)


def rows() -> Iterator[Row]:
    for family in [transforms, short_time, tables]:
        yield from family()
