#!/usr/bin/env python3
"""Times the ops over rows and the optimizers, and prints Markdown tables.

A ratio is the other's time or memory over ours. BENCH_ONLY=a,b keeps the cases whose names have one of those parts.
"""

import argparse
import shutil
from pathlib import Path
from statistics import geometric_mean

from compare import table
from runner import CACHE, HERE, Columns, Command, build, measure, measure_memory, product, script

KERNELS = ("rope", "swiglu", "dropout_norm", "selective_scan", "returns")


def baseline(checkout: Path) -> Command:
    """The benchmark of the built-in ops, built against another checkout of the library."""
    copy = CACHE / "baseline" / "bench"
    shutil.copytree(HERE / "product" / "src", copy / "product" / "src", dirs_exist_ok=True)
    shutil.copy2(HERE / "timing.rs", copy)
    (copy / "product" / "Cargo.toml").write_text(
        '[package]\nname = "baseline"\nedition = "2024"\n[[bin]]\nname = "built_ins"\npath = "src/built_ins.rs"\n'
        f"[dependencies]\ntensor-core = {{ path = '{checkout.resolve() / 'tensor-core'}' }}\n[workspace]\n"
    )
    return build("baseline", copy / "product", "built_ins")


def ratios(title: str, ours: dict[str, float], others: Columns) -> None:
    shared = [row for row in ours if all(row in other for other in others.values())]
    if not shared:
        return
    columns = [[other[row] / max(ours[row], 1) for row in shared] for other in others.values()]
    rows = [[row, f"{ours[row]:.0f}", *(f"{column[i]:.2f}" for column in columns)] for i, row in enumerate(shared)]
    means = [f"{geometric_mean(column):.2f}" if min(column) > 0 else "" for column in columns]
    table(title, ["Case", "Ours", *others], [*rows, ["Geometric mean", "", *means]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout to compare the built-in ops with")
    parser.add_argument("--binary", type=Path, help="a release build of the example `formulas`, in place of new ones")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peers = {"eager": script("torch_rows.py"), "compiled": [*script("torch_rows.py"), "--compile"]}
    commands = {"formulas": [str(options.binary.resolve())] if options.binary else product("formulas"), **peers}
    if options.baseline or not options.binary:
        commands["built_ins"] = product("built_ins")
    times = measure(commands | ({"baseline": baseline(options.baseline)} if options.baseline else {}), options.rounds)
    memory = measure_memory({name: commands[name] for name in ("formulas", *peers)})

    ours = times["formulas"]
    theirs = {name: times[name] for name in peers}
    kernels = {row: time for row, time in ours.items() if row.startswith(KERNELS)}
    others = {row: time for row, time in ours.items() if row not in kernels}
    ratios("Users' formulas, µs. Targets: 3.5 as a mean and 2 for each, and 1", others, theirs)
    ratios("Parts, random numbers and scans, µs. Targets: 3 and 1.5", kernels, theirs)
    ratios("Their peak memory, KiB. Target: above 1", memory["formulas"], {name: memory[name] for name in peers})
    ratios("Optimizers, µs. Target: 1", times.get("built_ins", {}), {"fused=True": times["eager"]})
    compiled = {row.replace("compiled", "loaded"): time for row, time in ours.items() if row.startswith("compiled")}
    ratios("Ops of a program from a file, µs. Target: 0.67", ours, {"compiled": compiled})
    if options.baseline:
        ratios("Built-in ops, µs. Target: 0.9 of 1ab58c3", times["built_ins"], {"baseline": times["baseline"]})


if __name__ == "__main__":
    main()
