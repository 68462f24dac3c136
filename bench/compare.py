#!/usr/bin/env python3
"""Times this library beside PyTorch, candle and burn in one run, and prints Markdown tables.

A ratio is the fastest peer's time over ours: above 1, we are ahead. TORCH_PYTHON names a Python that has torch and
transformers. The first run builds candle and burn into the user's cache folder, in about 15 minutes on two cores.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from runner import HERE, cold_build, kernel_peer, measure, measure_memory, output, product, script

OURS = "tensor-core"
PEERS = ("torch", "compile", "candle", "burn")
# For each prefix of a row's name: what the group is, and the geometric mean that it must reach.
GROUPS = {
    "cast": ("Casts", 2.0),
    "op": ("Elementwise ops and reductions", 2.0),
    "tiny": ("16-element ops", 2.0),
    "fused": ("A fused op, forward and backward", 7.0),
    "matmul": ("Matmul", 1.0),
}
FLOOR = 0.85


@dataclass(frozen=True)
class Result:
    """A ratio, and the least that it should be or, for `growth`, the most."""

    name: str
    ratio: float
    target: float
    against: str
    growth: bool = False

    def met(self) -> bool:
        return self.ratio <= self.target if self.growth else self.ratio >= self.target


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"### {title}\n")
    for cells in [header, ["---", *["--:"] * (len(header) - 1)], *rows]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def kernels(options: argparse.Namespace) -> list[Result]:
    columns = measure({OURS: product("kernels"), **{peer: kernel_peer(peer) for peer in options.peers}}, options.rounds)
    ratios = {
        row: min(theirs) / ours
        for row, ours in columns[OURS].items()
        if (theirs := [columns[peer][row] for peer in options.peers if row in columns[peer]])
    }
    rows = (
        [row, *(f"{column[row]:.2f}" if row in column else "" for column in columns.values()), f"{ratio:.2f}"]
        for row, ratio in ratios.items()
    )
    table("Kernels", ["Microseconds", *columns, "Ratio"], rows)
    results = [
        Result(name, statistics.geometric_mean(group), target, "fastest peer")
        for prefix, (name, target) in GROUPS.items()
        if (group := [ratio for row, ratio in ratios.items() if row.startswith(prefix)])
    ]
    worst = min(ratios, key=ratios.__getitem__)
    return [*results, Result(f"Worst kernel: {worst}", ratios[worst], FLOOR, "fastest peer")]


def casts(options: argparse.Namespace) -> list[Result]:
    times = measure({OURS: [*product("models"), "casts"]}, options.rounds)[OURS]
    pairs = [row.removeprefix("cast ") for row in times if row.startswith("cast ")]
    ratios = {pair: times[f"copy {pair}"] / times[f"cast {pair}"] for pair in pairs}
    dtypes = list(dict.fromkeys(pair.split(">")[0] for pair in pairs))
    rows = ([a, *("" if a == b else f"{ratios[f'{a}>{b}']:.2f}" for b in dtypes)] for a in dtypes)
    table("Casts of 4M elements, as a share of a plain copy's rate", ["From, to", *dtypes], rows)
    worst = min(ratios, key=ratios.__getitem__)
    return [
        Result(f"Median of {len(pairs)} casts", statistics.median(ratios.values()), 0.8, "plain copy"),
        Result(f"Worst cast: {worst}", ratios[worst], 0.4, "plain copy"),
    ]


def inference(options: argparse.Namespace) -> list[Result]:
    arguments = ["inference", *output([*script("fetch.py"), options.gpt2, options.minilm]).splitlines()]
    commands = {OURS: product("models") + arguments, "torch": script("torch_models.py") + arguments}
    ours, theirs = measure(commands, options.rounds).values()
    rows = (
        [row, f"{1e6 / ours[row]:.1f}", f"{1e6 / theirs[row]:.1f}", f"{theirs[row] / ours[row]:.2f}"] for row in ours
    )
    table("Inference", ["Tokens or batches a second", *commands, "Ratio"], rows)
    return [
        *(Result(row, theirs[row] / ours[row], 1.5 if "gpt2" in row else 1.0, "PyTorch") for row in ours),
        Result("distilgpt2 bf16 over f32", ours["distilgpt2 f32"] / ours["distilgpt2 bf16"], 1.0, "our f32"),
    ]


def training(options: argparse.Namespace) -> list[Result]:
    commands = {OURS: [*product("models"), "training"], "torch": [*script("torch_models.py"), "training"]}
    rows, results = [], []
    for columns, what, unit, scale, target in (
        (measure(commands, options.rounds), "time", "ms", 1000, 1.2),
        (measure_memory(commands), "added memory", "MiB", 1024, 1.0),
    ):
        for row, ours in columns[OURS].items():
            theirs = columns["torch"][row]
            ratio = theirs / max(ours, 1)
            rows.append([f"{row}, {what} in {unit}", f"{ours / scale:.1f}", f"{theirs / scale:.1f}", f"{ratio:.2f}"])
            results.append(Result(f"{row}, {what}", ratio, target, "PyTorch"))
    table("Training with AdamW", ["Work", *commands, "Ratio"], rows)
    return results


def scaling(options: argparse.Namespace) -> list[Result]:
    commands = {OURS: [*product("models"), "scaling"]}
    rows, results = [], []
    for values, what, unit, scale in (
        (measure(commands, options.rounds)[OURS], "time", "ms", 1000),
        (measure_memory(commands)[OURS], "memory", "MiB", 1024),
    ):
        growth = {}
        for name in (row.removesuffix(" x1") for row in values if row.endswith(" x1")):
            small, large = values[f"{name} x1"], values[f"{name} x10"]
            growth[name] = large / max(small, 1)
            rows.append([f"{name}, {unit}", f"{small / scale:.2f}", f"{large / scale:.2f}", f"{growth[name]:.1f}"])
        for kind in ("elements", "graph"):
            if group := [ratio for name, ratio in growth.items() if name.startswith(kind)]:
                results.append(Result(f"Ten times the {kind}, worst {what}", max(group), 12, "one time", growth=True))
    table("Scaling", ["Work", "One time", "Ten times", "Growth"], rows)
    return results


def debug(options: argparse.Namespace) -> list[Result]:
    commands = {"debug": product("kernels", release=False), "release": product("kernels")}
    slow, fast = measure(commands, options.rounds).values()
    # A fused op is the user's own code, which a debug build leaves unoptimised.
    ratios = {row: slow[row] / fast[row] for row in fast if not row.startswith("fused")}
    rows = ([row, f"{slow[row]:.2f}", f"{fast[row]:.2f}", f"{ratio:.2f}"] for row, ratio in ratios.items())
    table("A debug build, with dependencies at opt-level 3", ["Microseconds", *commands, "Growth"], rows)
    worst = max(ratios, key=ratios.__getitem__)
    return [
        Result("Debug build, geometric mean", statistics.geometric_mean(ratios.values()), 1.5, "release", growth=True),
        Result(f"Debug build, worst: {worst}", ratios[worst], 1.5, "release", growth=True),
    ]


def build(_: argparse.Namespace) -> list[Result]:
    ours = cold_build(
        f"tensor-core = {{ path = {json.dumps(str(HERE.parent / OURS))} }}",
        'fn main() { let x = tensor_core::Tensor::<f32>::ones([2, 2]); println!("{}", x.matmul(&x).exp()); }',
    )
    theirs = cold_build(
        'candle-core = "=0.11.1"',
        "use candle_core::*; fn main() -> Result<()> { let x = Tensor::ones((2, 2), DType::F32, &Device::Cpu)?;"
        ' Ok(println!("{}", x.matmul(&x)?.exp()?)) }',
    )
    row = ["Cold release build", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}"]
    table("Building", ["CPU seconds", OURS, "candle-core", "Ratio"], [row])
    return [Result("Cold release build", theirs / ours, 1 / 0.6, "candle-core")]


SUITES: dict[str, Callable[[argparse.Namespace], list[Result]]] = {
    suite.__name__: suite for suite in (kernels, casts, inference, training, scaling, debug, build)
}


def some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--suites", type=some_of(SUITES), default=",".join(SUITES), help="what to measure")
    parser.add_argument("--peers", type=some_of(PEERS), default=",".join(PEERS), help="the peers of the kernels")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of this many runs")
    parser.add_argument("--gpt2", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--minilm", default="sentence-transformers/all-MiniLM-L6-v2", help="likewise")
    parser.add_argument("--json", type=Path, help="save the ratios for chart.py; the file's other suites are kept")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless every target is met")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    saved = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    results = []
    for suite in options.suites:
        found = SUITES[suite](options)
        results += found
        if options.json:
            saved[suite] = [asdict(result) for result in found]
            options.json.write_text(
                json.dumps({name: saved[name] for name in SUITES if name in saved}, indent=1) + "\n"
            )
    rows = (
        [r.name, r.against, f"{r.ratio:.2f}", f"{'≤' if r.growth else '≥'} {r.target:.3g}", "yes" if r.met() else "no"]
        for r in results
    )
    table("Summary", ["Work", "Against", "Ratio", "Target", "Met"], rows)
    sys.exit(options.check and not all(result.met() for result in results))


if __name__ == "__main__":
    main()
