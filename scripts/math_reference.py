"""Record the reference values that the f64 and complex math functions are tested against.

Finite cases come from mpmath. Complex zeros, infinities, NaNs and branch cuts come from NumPy, which
hands them to the C library as PyTorch does.

The file is a run of tables: a name padded to 16 bytes, the number of rows and of columns as u32, then
the rows as f64, all little-endian. A row holds the arguments and then the result. A real result is
two numbers: the nearest f64, and the exact value's distance from it in ULP.
"""

import argparse
import itertools
import math
import random
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Row = list[float]
Draw = Callable[[], float]

rng = random.Random(0)


def uniform(low: float, high: float) -> Draw:
    """Draw evenly from an interval."""
    return lambda: low + (high - low) * rng.random() * (1 - 1e-9 * rng.random())


def binades(low: int, high: int, *, around: float = 0, sign: int = 0) -> Draw:
    """Draw a distance from `around` whose exponent is even over a range, on either side unless `sign` picks one."""
    return lambda: around + (sign or rng.choice([-1, 1])) * math.ldexp(rng.uniform(1, 2), rng.randrange(low, high))


def near_quarter_turn() -> float:
    """Draw the f64 nearest to a multiple of π/2, where reducing the angle cancels the most."""
    return float(rng.randrange(1, 2 ** rng.randrange(1, 40)) * mp.pi / 2)


ANY, SUBNORMAL, SMALL = binades(-1074, 1024), binades(-1074, -1020), binades(-60, 0)
POSITIVE = [binades(-1074, 1024, sign=1), binades(-1074, -1020, sign=1), binades(-52, -1, around=1), uniform(0, 3)]
ANGLES = [uniform(-7, 7), binades(-30, 40), binades(36, 44), near_quarter_turn, ANY]
UNIT = [uniform(-1, 1), uniform(0.4, 0.6), SMALL, SUBNORMAL, binades(-53, -1, around=1, sign=-1)]
GROWTH = [uniform(-2, 2), uniform(-40, 40), uniform(-746, 712), uniform(709, 711), SMALL, SUBNORMAL]

REAL: dict[str, list[Draw]] = {
    "exp": [*GROWTH, uniform(-746, -707)],
    "expm1": GROWTH,
    "log": POSITIVE,
    "log2": POSITIVE,
    "log10": POSITIVE,
    "log1p": [*POSITIVE, uniform(-1, 1), SMALL, binades(-53, -1, around=-1, sign=1), binades(1020, 1024, sign=1)],
    "sin": ANGLES,
    "cos": ANGLES,
    "tan": ANGLES,
    "asin": UNIT,
    "acos": [*UNIT, binades(-53, -1, around=-1, sign=1)],
    "atan": [uniform(-3, 3), binades(-30, 60), ANY],
    "sinh": GROWTH,
    "cosh": GROWTH,
    "tanh": [uniform(-1, 1), uniform(-21, 21), SMALL, SUBNORMAL],
    "asinh": [uniform(-2, 2), binades(-30, 60), ANY],
    "acosh": [uniform(1, 3), binades(-52, 60, around=1, sign=1), binades(0, 1024, sign=1)],
    "atanh": UNIT,
    "erf": [uniform(-1, 1), uniform(-6.5, 6.5), SMALL, SUBNORMAL],
}
PAIRS = [uniform(-3, 3), binades(-30, 30), ANY, SUBNORMAL, binades(1021, 1024)]
COMPLEX = [name for name in REAL if name != "erf"] + ["sqrt"]
SPECIAL = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.0, math.inf, -math.inf, math.nan]


def exact(name: str) -> Callable[..., Any]:
    """Return mpmath's version of a function."""
    others = {"log2": lambda x: mp.log(x) / mp.ln2, "pow": mp.power, "divide": mp.fdiv}
    function: Callable[..., Any] = others.get(name) or getattr(mp, name)
    return function


def real_row(name: str, *arguments: float) -> Row:
    """Return the arguments and the result."""
    value = exact(name)(*map(mp.mpf, arguments))
    nearest = float(value)
    return [*arguments, nearest, float((value - nearest) / math.ulp(nearest)) if math.isfinite(nearest) else 0]


def cycle(draws: list[Draw], count: int) -> Iterator[Draw]:
    """Take the draws in turn."""
    return itertools.islice(itertools.cycle(draws), count)


def power_row(base: float) -> Row:
    """Choose an exponent that puts the power anywhere from underflow to overflow."""
    exponent = rng.choice([uniform(-746, 710), uniform(-3, 3)])() / (math.log(base) or 1)
    return real_row("pow", *rng.choice([(base, exponent), (base, exponent), (-base, float(round(exponent)))]))


def complex_point() -> complex:
    """Draw an ordinary point, or one that is tiny, huge, or near a branch point or a circle where a log vanishes."""
    circle = complex(mp.expj(rng.uniform(-3, 3)))
    near_one = complex(rng.choice([-1, 1]) * binades(-60, -1, around=1)(), rng.choice([SMALL, binades(-900, 0)])())
    plain = [complex(draw(), draw()) for draw in [*PAIRS, SMALL, uniform(-30, 30)]]
    steep = complex(rng.choice([-1, 1]) * rng.uniform(709, 712), rng.uniform(-3, 3))
    return rng.choice([*plain, circle, circle - 1, near_one, near_one * 1j, steep, steep * 1j])


def complex_row(name: str, *arguments: complex) -> Row:
    """Return the parts of the arguments and of the result."""
    if name in ("exp", "expm1", "sinh", "cosh", "tanh"):
        arguments = tuple(complex(min(max(z.real, -3000), 3000), z.imag) for z in arguments)
    if name in ("sin", "cos", "tan"):
        arguments = tuple(complex(z.real, min(max(z.imag, -3000), 3000)) for z in arguments)
    # mpmath's formulas cancel across the whole range of exponents.
    with mp.workprec(4500):
        value = complex(exact(name)(*map(mp.mpc, arguments)))
    return [part for z in (*arguments, value) for part in (z.real, z.imag)]


def special_rows(name: str) -> Iterator[Row]:
    """Cross the special values."""
    function = getattr(np, f"arc{name[1:]}" if name.startswith("a") else name)
    for re, im in itertools.product(SPECIAL, SPECIAL):
        with np.errstate(all="ignore"):
            value = function(np.complex128(complex(re, im)))
        yield [re, im, value.real, value.imag]


def tables(count: int) -> Iterator[tuple[str, list[Row]]]:
    """Yield every table with its name."""
    for name, draws in REAL.items():
        yield name, [real_row(name, draw()) for draw in cycle(draws, count)]
    for name in ("atan2", "hypot"):
        yield name, [real_row(name, draw(), draw()) for draw in cycle(PAIRS, count)]
    # The libm crate is 479 ULP off here: a base near one, with an exponent over 2^31.
    shortcut = real_row("pow", 1.000000207188121, -3352889199.8258348)
    yield "pow", [shortcut, *(power_row(draw()) for draw in cycle(POSITIVE, 2 * count))]

    few = min(count // 2, 1000)
    for name in COMPLEX:
        yield f"complex {name}", [complex_row(name, complex_point()) for _ in range(few)]
        # C has no complex versions of these, and NumPy's formulas leave their edges to chance.
        if name not in ("expm1", "log1p"):
            yield f"special {name}", list(special_rows(name))
    yield "complex divide", [complex_row("divide", complex_point(), complex_point()) for _ in range(2 * few)]
    part = uniform(-3, 3)
    exponents = [rng.choice([complex(part(), part()), part(), rng.randrange(-5, 6)]) for _ in range(few)]
    yield "complex pow", [complex_row("pow", complex(part(), part()), complex(w)) for w in exponents]


def main() -> None:
    """Write the file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=160, help="cases for each real function")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent.parent / "tensor-core/src/dtype/math/tests/reference.bin"
    )
    options = parser.parse_args()
    mp.mp.prec = 120
    chunks = [
        struct.pack("<16sII", name.ljust(16).encode(), len(rows), len(rows[0])) + np.array(rows, "<f8").tobytes()
        for name, rows in tables(options.points)
    ]
    options.output.write_bytes(b"".join(chunks))


if __name__ == "__main__":
    main()
