"""Times many ops at the shapes of real models beside PyTorch, worst first. Run it with a Python that has torch.

A ratio is PyTorch's time over ours, so below 1 we are behind.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import runner
import torch
import wide_cases
import wide_everyday
import wide_models
import wide_training
from torch import Tensor
from wide_inputs import PERIOD, Work, restart, values


def microseconds(seconds: float, work: Work) -> float:
    """The best batch after a warm-up, of two or more."""
    work()
    begin, best, batches, calls = time.perf_counter(), math.inf, 0, 1
    while batches < 2 or time.perf_counter() - begin + best * calls < seconds:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        best = min(best, (time.perf_counter() - start) / calls)
        calls = max(1, int(0.002 / best))
        batches += 1
    return best * 1e6


def digest(x: Tensor) -> list[Any]:
    """Dtype, shape, contiguity, norm and a projection that depends on the order."""
    flat = (x.real + x.imag if x.is_complex() else x).double().flatten()
    weights = values().flip(0).repeat(len(flat) // PERIOD + 1)[: len(flat)].double()
    return [
        str(x.dtype).removeprefix("torch."),
        x.shape,
        x.is_contiguous(),
        flat.norm().item(),
        (flat @ weights).item(),
    ]


def torch_side(args: argparse.Namespace) -> None:
    """Prints what the binary prints."""
    torch.set_num_threads(args.threads)
    values()
    for family in [*wide_cases.FAMILIES, *wide_everyday.FAMILIES, *wide_training.FAMILIES, wide_models.models]:
        for case, make in family():
            name = f"{family.__name__}/{case}"
            if not name.startswith(tuple(args.prefix.split(","))):
                continue
            restart()
            try:
                with torch.inference_mode(not (name.endswith("_fwdbwd") or family is wide_cases.optim)):
                    work = make()
                    if args.check:
                        work()
                        result = json.dumps([digest(x) for x in work()])
                    else:
                        result = f"{microseconds(args.seconds, work):.3f}"
                    del work
            except (RuntimeError, OSError) as error:
                print(f"{name}: {error!r}", file=sys.stderr)
                result = "fail"
            print(f"{name}\t{result}", flush=True)


def run_side(side: str, args: argparse.Namespace) -> dict[str, str]:
    """Runs one side in a process of its own, so that no thread of the other is left spinning."""
    ours = [str(args.binary.resolve()), args.prefix]
    command = ours if side == "ours" else [sys.executable, __file__, "--torch-side", *sys.argv[1:]]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        env = dict.fromkeys(("TENSOR_CORE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(args.threads))
        env |= {"TMPDIR": folder, "WIDE_SECONDS": str(args.seconds), "WIDE_CHECK": str(int(args.check))}
        done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True, check=False)
    print(f"{side}: {time.perf_counter() - start:.0f} s, exit {done.returncode}", file=sys.stderr)
    return dict(line.split("\t") for line in done.stdout.splitlines())


def agree(name: str, ours: list[Any], theirs: list[Any]) -> bool:
    """Compares two digests. Random cases draw other numbers, so only their norms can agree."""
    if ours[:2] != theirs[:2] or None in ours:
        return False
    if name.startswith("random/"):
        return "multinomial" in name or math.isclose(ours[3], theirs[3], rel_tol=0.01)
    tolerance = {"bfloat16": 0.05, "float16": 0.005, "float32": 1e-4, "complex64": 1e-4}.get(ours[0], 1e-9) * theirs[3]
    if name.startswith("models/") and name.endswith("_fwdbwd"):
        # Rounding opens or shuts a few ReLUs. PyTorch's own gradients in f32 and f64 differ by 0.6%.
        tolerance = 0.02 * theirs[3]
    return abs(ours[3] - theirs[3]) <= tolerance and abs(ours[4] - theirs[4]) <= tolerance


def check(args: argparse.Namespace) -> bool:
    """Whether both sides have the same cases, with the same results and gradients."""
    sides = [run_side(side, args) for side in ("ours", "torch")]
    names, wrong = sides[0] | sides[1], 0
    for name in names:
        texts = [side.get(name, "fail") for side in sides]
        digests: list[list[Any]] = [[] if text == "fail" else json.loads(text) for text in texts]
        ours, theirs = digests
        if not ours or len(ours) != len(theirs) or not all(map(partial(agree, name), ours, theirs)):
            wrong += 1
            print(f"{name} DIFFERS\n  ours  {texts[0]}\n  torch {texts[1]}")
        elif [x[2] for x in ours] != [x[2] for x in theirs]:
            print(f"{name} agrees; contiguous: ours {[x[2] for x in ours]}, torch {[x[2] for x in theirs]}")
    print(f"{len(names) - wrong} of {len(names)} cases agree")
    return bool(names) and not wrong


def best(rounds: Iterable[dict[str, str]], name: str) -> float | None:
    texts = [times.get(name, "fail") for times in rounds]
    return None if "fail" in texts else min(map(float, texts))


def compare(args: argparse.Namespace) -> bool:
    """Prints the table, and tells whether every case ran."""
    runs = [run_side(side, args) for _ in range(args.rounds) for side in ("ours", "torch")]
    rows = {name: (best(runs[0::2], name), best(runs[1::2], name)) for name in runs[0] | runs[1]}
    ratios = {name: theirs / ours for name, (ours, theirs) in rows.items() if ours and theirs}
    if not rows:
        sys.exit(f"no case starts with {args.prefix!r}")
    print(f"{f'microseconds, {args.threads} threads':<42}{'ours':>12}{'PyTorch':>12}{'ratio':>8}")
    for name in sorted(rows, key=lambda name: ratios.get(name, 0)):
        ours, theirs = (f"{value:.1f}" if value else "fail" for value in rows[name])
        print(f"{name:<42}{ours:>12}{theirs:>12}{f'{ratios[name]:.2f}' if name in ratios else '-':>8}")
    families: dict[str, list[float]] = {}
    for name, ratio in ratios.items():
        families.setdefault(name.split("/")[0], []).append(ratio)
    means = sorted(families.items(), key=lambda item: statistics.geometric_mean(item[1]))
    print(f"\n{'family':<14}{'cases':>6}{'geomean':>9}{'worst':>8}")
    for family, group in [*means, ("overall", list(ratios.values()))] if ratios else []:
        print(f"{family:<14}{len(group):>6}{statistics.geometric_mean(group):>9.2f}{min(group):>8.2f}")
    return len(ratios) == len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prefix", nargs="?", default="", help="only the cases whose names start with one of these, with commas between"
    )
    parser.add_argument("--binary", type=Path, help="a release build of wide/, in place of a new one")
    parser.add_argument("--check", action="store_true", help="compare results and gradients in place of times")
    parser.add_argument("--seconds", type=float, default=0.22, help="the time for a case")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--torch-side", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.torch_side:
        torch_side(args)
    else:
        args.binary = args.binary or Path(runner.build("wide", runner.HERE / "wide", "wide")[0])
        sys.exit(0 if (check if args.check else compare)(args) else 1)


if __name__ == "__main__":
    main()
