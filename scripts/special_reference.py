"""Writes exact values of the special functions to tests/fixtures/math/special.safetensors. Needs mpmath and numpy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
from safetensors.numpy import save_file

POINTS = 250
source = np.random.RandomState(0)


def even(low: float, high: float) -> Any:
    return source.uniform(low, high, POINTS)


def powers(low: float, high: float) -> Any:
    return 10 ** even(low, high)


def lgamma(x: Any) -> Any:
    return mpmath.re(mpmath.loggamma(x))


FUNCTIONS: dict[str, tuple[Callable[[Any], Any], list[Any]]] = {
    "erfc": (mpmath.erfc, [even(-4, 0.4), even(0.2, 1), even(1, 9), even(9, 26)]),
    "erfinv": (mpmath.erfinv, [even(-1, 1), even(0.5, 1), powers(-30, 0), 1 - powers(-7, -1)]),
    "lgamma": (lgamma, [powers(-30, 0), even(0.5, 2.5), even(2, 12), powers(1, 30)]),
    "lgamma/negative": (lgamma, [-powers(-30, 0), even(-12, 0), -powers(1, 3)]),
    "digamma": (mpmath.digamma, [powers(-30, 0), even(0.5, 3), powers(0, 30)]),
    "digamma/negative": (mpmath.digamma, [-powers(-30, 0), even(-12, 0), -powers(1, 3)]),
    "exp2": (lambda x: 2**x, [even(-1, 1), even(-150, 127)]),
}


def main() -> None:
    mpmath.mp.dps = 50
    tensors = {}
    for name, (function, parts) in FUNCTIONS.items():
        tensors[f"{name}.x"] = points = np.concatenate(parts).astype(np.float32)
        tensors[f"{name}.y"] = np.array([float(function(mpmath.mpf(float(x)))) for x in points])
    save_file(tensors, Path(__file__).resolve().parent.parent / "tests/fixtures/math/special.safetensors")


if __name__ == "__main__":
    main()
