"""Records PyTorch's values and gradients into tests/fixtures/conformance/.

    python scripts/record_conformance.py [FAMILY ...]

Needs torch and numpy. Each row here has a row of the same name in tests/conformance/table/, which replays it.
The output counts the elements that each named rule leaves out of the comparison.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from conformance import (
    arrangements,
    creation,
    elementwise,
    fft,
    indexing,
    layers,
    linalg,
    picks,
    products,
    reductions,
    shape,
    special,
    statistics,
    training,
)
from conformance.fixture import encode
from conformance.record import record

FAMILIES = {
    "elementwise": elementwise.rows,
    "reductions": reductions.rows,
    "shape": shape.rows,
    "indexing": indexing.rows,
    "products": products.rows,
    "creation": creation.rows,
    "special": special.rows,
    "picks": picks.rows,
    "arrangements": arrangements.rows,
    "statistics": statistics.rows,
    "layers": layers.rows,
    "training": training.rows,
    "linalg": linalg.rows,
    "fft": fft.rows,
}
FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "conformance"


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}")
    for family in sys.argv[1:] or FAMILIES:
        if family not in FAMILIES:
            sys.exit(f"{family} is not one of {', '.join(FAMILIES)}")
        excluded: Counter[str] = Counter()
        rows = list(FAMILIES[family]())
        records = [
            record(row, dtype, case, excluded) for row in rows for dtype in row.dtypes for case in row.cases(dtype)
        ]
        size = (FIXTURES / f"{family}.bin").write_bytes(encode(records))
        elements = sum(expected.values.numel() for r in records for expected in r.outputs + r.gradients)
        print(f"{family}: {len(rows)} rows, {len(records)} cases, {elements} elements, {size} bytes")
        for rule, count in sorted(excluded.items()):
            print(f"  {rule}: {count}")


if __name__ == "__main__":
    main()
