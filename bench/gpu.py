#!/usr/bin/env python3
"""Times this library beside PyTorch on one GPU, and prints a Markdown table.

A ratio is PyTorch's time over ours. TORCH_PYTHON names a Python whose torch has CUDA.
"""

import argparse
import sys

from compare import table
from runner import CACHE, HERE, measure, output, script

# For the first word of a case's name, the least ratio. The other cases are there to show cliffs.
TARGETS = {"other": 0.0, "cast": 1.0, "op": 1.0, "tiny": 1.5, "fused": 3.0, "matmul": 0.95, "training": 0.8}
# The bytes that a case reads and writes for each element, and the least share of the card's rate of copying.
BYTES = {
    "copy": 8,
    "cast f32 to bf16": 6,
    "cast bf16 to f32": 6,
    "cast f32 to u8": 5,
    "op add f32": 12,
    "op exp f32": 8,
    "op gelu bf16": 4,
}
SHARE = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--torch-device", default="cuda", help="the same card, as PyTorch names it")
    parser.add_argument("--side", default="4096", help="of a matrix; a vector has four times its elements")
    parser.add_argument("--binary", help="product's `gpu`, if it was built elsewhere with the feature `gpu`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    target = CACHE / "gpu" / "target"
    if not options.binary:
        manifest = ["--manifest-path", str(HERE / "product" / "Cargo.toml"), "--target-dir", str(target)]
        output(["cargo", "build", "--release", "-q", "--features", "gpu", "--bin", "gpu", *manifest])
    ours = [options.binary or str(target / "release" / "gpu"), options.device, options.side]
    theirs = [*script("torch_gpu.py"), options.torch_device, options.side]
    times = measure({"ours": ours, "torch": theirs}, options.rounds)

    rows, missed = [], False
    for name, time in times["ours"].items():
        ratio, least = times["torch"][name] / time, TARGETS[name.split()[0]]
        share = BYTES[name] / time / (BYTES["copy"] / times["torch"]["copy"]) if name in BYTES else None
        missed |= ratio < least or (share is not None and share < SHARE)
        figures = [f"{time:.1f}", f"{times['torch'][name]:.1f}", f"{ratio:.2f}", f"{least or ''}"]
        rows.append([name, *figures, "" if share is None else f"{share:.0%}"])
    table(options.device, ["Case", "µs", "PyTorch", "Ratio", "Target", f"Of a copy's rate ({SHARE:.0%})"], rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
