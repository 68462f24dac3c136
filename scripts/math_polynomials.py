"""Fit the polynomials of the real math functions and write them as Rust.

Run `python scripts/math_polynomials.py && cargo fmt`. Needs mpmath and NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Number = Any  # mpmath has no type annotations.
Function = Callable[[Number], Number]

OUTPUT = Path(__file__).parent.parent / "tensor-core/src/dtype/math/polynomials.rs"
GRID = 400
# After this many coefficients, the rounding of the others is too small to be worth a new fit.
REFITS = 5
# From this many coefficients on, the odd and even terms form two chains that the CPU runs side by side.
LONG = 10

mp.mp.dps = 100


@dataclass(frozen=True)
class Fit:
    """A polynomial P that minimises the largest `weight * |P - target|` over `span`."""

    name: str
    doc: str
    target: Function
    weight: Function  # Turns an error of P into the relative error of the function built on it.
    span: tuple[float, float]
    degrees: dict[str, int]


def alternating_peaks(errors: list[Number], level: Number, count: int) -> list[int]:
    """Pick `count` errors of alternating sign that reach `level`, the largest among them."""
    first, *others = (i for i, error in enumerate(errors) if abs(error) > 0.999 * level)
    peaks = [first]
    for i in others:
        if (errors[i] > 0) != (errors[peaks[-1]] > 0):
            peaks.append(i)
        elif abs(errors[i]) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(xs: list[Number], ys: list[Number], weights: list[Number], degree: int) -> list[Number]:
    """Return the minimax coefficients on a grid, constant first."""
    count = degree + 2
    nodes = [(2 * i + 1) * len(xs) // (2 * count) for i in range(count)]
    for _ in range(100):
        rows = [[xs[i] ** k for k in range(degree + 1)] + [(-1) ** j / weights[i]] for j, i in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in nodes])
        errors = [w * (mp.polyval(coefficients[::-1], x) - y) for x, y, w in zip(xs, ys, weights, strict=True)]
        if max(map(abs, errors)) < 1.01 * abs(level):
            return list(coefficients)
        nodes = alternating_peaks(errors, abs(level), count)
    raise ArithmeticError("the exchange did not converge")


def solve(fit: Fit, dtype: str) -> tuple[list[str], float]:
    """Return the coefficients as literals, and the relative error that they leave."""
    low, high = map(mp.mpf, fit.span)
    grid = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * GRID)) ** 2 for i in range(GRID)]
    targets, weights = [fit.target(x) for x in grid], [abs(fit.weight(x)) for x in grid]
    rounded = np.float32 if dtype == "f32" else np.float64
    literals: list[str] = []
    rest: list[Number] = []
    for k in range(fit.degrees[dtype] + 1):
        # Each coefficient is rounded in turn, and the later ones make up for it.
        if k < REFITS:
            rest = remez(grid, targets, weights, fit.degrees[dtype] - k)
        coefficient = rounded(float(rest.pop(0)))
        literals.append(str(coefficient))
        targets = [(y - float(coefficient)) / x for x, y in zip(grid, targets, strict=True)]
        weights = [w * abs(x) for x, w in zip(grid, weights, strict=True)]
    return literals, float(max(abs(y) * w for y, w in zip(targets, weights, strict=True)))


def odd(name: str, function: Function, limit: float, f32: int, f64: int) -> Fit:
    """Fit an odd function whose slope at zero is one."""
    return Fit(
        name,
        f"`{name}(x) = x + x³ P(x²)` for `|x| <= {limit}`.",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        {"f32": f32, "f64": f64},
    )


def erf(limit: float, degrees: dict[str, int]) -> Fit:
    """Fit the eighth root of erfc, which is far closer to a polynomial than erf is."""
    return Fit(
        "erf",
        "`erfc(x) = (1 - (x + x P(x)) / 8)^8` until erf rounds to one.",
        lambda x: 8 * (1 - mp.root(mp.erfc(x), 8)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.root(mp.erfc(x), 8) / mp.erf(x),
        (0, limit),
        degrees,
    )


def atanh_ratio(z: Number) -> Number:
    """Return `2 atanh(s) / s` for `z = s²`."""
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


LOG_SPAN = (0, 0.02944)  # The square of (m - 1) / (m + 1), for m from sqrt(1/2) to sqrt(2).

FITS = [
    Fit(
        "exp",
        "`exp(x) = 1 + x + x² P(x)` for `|x| <= ln 2`.",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.exp(x),
        (-0.6932, 0.6932),
        {"f32": 5, "f64": 11},
    ),
    Fit(
        "expm1",
        "`expm1(x) = x + x² P(x)` for `|x| <= ln 2 / 2`.",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-0.3466, 0.3466),
        {"f32": 4, "f64": 10},
    ),
    Fit(
        "tanh",
        "`expm1(2x) / 2 = x + x² P(x)` for `|x| <= ln 2 / 4`.",
        lambda x: (mp.expm1(2 * x) / 2 - x) / x**2,
        lambda x: 2 * x**2 / mp.expm1(2 * x),
        (-0.1733, 0.1733),
        {"f32": 4, "f64": 9},
    ),
    Fit(
        "log",
        "`2 atanh(x) = 2x + x³ P(x²)` for `|x| <= 3 - √8`.",
        lambda z: (atanh_ratio(z) - 2) / z,
        lambda z: z / atanh_ratio(z),
        LOG_SPAN,
        {"f32": 2, "f64": 6},
    ),
    Fit(
        "cos",
        "`cos(x) = 1 + x² P(x²)` for `|x| <= 0.83`.",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, 0.83**2),
        {"f32": 3, "f64": 6},
    ),
    # A little past π/4, because the nearest quadrant of a large angle is found only roughly.
    odd("sin", mp.sin, 0.83, 2, 5),
    odd("tan", mp.tan, 0.83, 6, 14),
    odd("asin", mp.asin, 0.5, 4, 11),
    odd("atan", mp.atan, 0.5, 4, 11),
    odd("sinh", mp.sinh, 1, 3, 6),
    erf(4, {"f32": 7}),
    erf(6, {"f64": 24}),
]

# pow needs more precision than its result has, so these all run in f64.
POW_FITS = [
    Fit(
        "short_log2",
        "`2 atanh(x) / ln 2 = x P(x²)` for `|x| <= 3 - √8`, for f32 powers.",
        lambda z: atanh_ratio(z) / mp.ln2,
        lambda z: mp.ln2 / atanh_ratio(z),
        LOG_SPAN,
        {"f64": 4},
    ),
    Fit(
        "short_exp2",
        "`2^x = P(x)` for `|x| <= 1/2`, for f32 powers.",
        lambda x: 2**x,
        lambda x: 2**-x,
        (-0.5, 0.5),
        {"f64": 6},
    ),
    Fit(
        "long_log",
        "`2 atanh(x) = 2x + 2x³/3 + x⁵ P(x²)` for `|x| <= 3 - √8`, for f64 powers.",
        lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / atanh_ratio(z),
        LOG_SPAN,
        {"f64": 7},
    ),
]

HEADER = """//! Minimax polynomials, constant term first. Written by `scripts/math_polynomials.py`: edit that.

use super::real::Real;
use crate::kernel::level::Isa;

macro_rules! horner {
    ($x:ident; $last:expr) => { $last };
    ($x:ident; $first:expr, $($rest:expr),+) => { $x.mad::<I>(horner!($x; $($rest),+), $first) };
}
"""


def horner(variable: str, literals: list[str], indent: str) -> str:
    """Return a call of the macro, which rustfmt leaves as it is."""
    lines = [", ".join(literals[i : i + 4]) for i in range(0, len(literals), 4)]
    terms = f",\n{indent}    ".join(lines)
    return f"horner!({variable};\n{indent}    {terms}\n{indent})"


def function(fit: Fit, dtype: str, visibility: str = "") -> str:
    """Return a Rust function that evaluates the polynomial."""
    literals, error = solve(fit, dtype)
    indent = " " * (4 if visibility else 8)
    if len(literals) < LONG:
        body = horner("x", literals, indent)
    else:
        body = (
            f"let square = x * x;\nlet odd = {horner('square', literals[1::2], indent)};\n"
            f"let even = {horner('square', literals[2::2], indent)};\n"
            f"x.mad::<I>(x.mad::<I>(even, odd), {literals[0]})"
        )
    signature = f"{visibility}fn {fit.name}_polynomial<I: Isa>(x: {dtype}) -> {dtype}"
    return f"// Relative error {error:.1e}.\n#[inline(always)]\n{signature} {{\n{body}\n}}\n"


def main() -> None:
    """Write the Rust file."""
    declarations = {fit.name: f"/// {fit.doc}\nfn {fit.name}_polynomial<I: Isa>(x: Self) -> Self;\n" for fit in FITS}
    items = [
        HEADER,
        "/// The `P` of each approximation.\npub trait Polynomials {",
        "".join(declarations.values()),
        "}\n",
    ]
    for dtype in ("f32", "f64"):
        methods = [function(fit, dtype) for fit in FITS if dtype in fit.degrees]
        items += [f"impl Polynomials for {dtype} {{", *methods, "}\n"]
    items += [f"/// {fit.doc}\n{function(fit, 'f64', 'pub ')}" for fit in POW_FITS]
    OUTPUT.write_text("\n".join(items), encoding="utf-8")


if __name__ == "__main__":
    main()
