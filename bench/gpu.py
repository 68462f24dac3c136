#!/usr/bin/env python3
"""Times this library beside PyTorch on one GPU, and prints a Markdown table.

A ratio is PyTorch's time over ours. TORCH_PYTHON names a Python whose torch has CUDA, and that has torchvision.
"""

import argparse
import csv
import sys

from compare import table
from runner import CACHE, HERE, PYTHON, measure, output, script


def build() -> str:
    target = CACHE / "gpu" / "target"
    places = ["--manifest-path", str(HERE.parent / "Cargo.toml"), "--target-dir", str(target)]
    features = ["--features", "cuda,opencl,fft,linalg"]
    output(["cargo", "build", "--release", "-q", "--example", "gpu_bench", *features, *places])
    return str(target / "release" / "examples" / "gpu_bench")


def is_h100(device: str) -> bool:
    ask = "import sys, torch; print(torch.cuda.get_device_name(sys.argv[1]))"
    return device.startswith("cuda") and "H100" in output([PYTHON, "-c", ask, device])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="runs only the cases whose names hold one of these")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--torch-device", default="cuda", help="the same card, as PyTorch names it")
    parser.add_argument("--peers", nargs="+", choices=["eager", "compile"], default=["eager", "compile"])
    parser.add_argument("--binary", help="the example `gpu_bench`, if it was built elsewhere")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ours = [options.binary or build(), "--device", options.device, *options.parts]
    peers = {peer: [*script("torch_gpu.py"), options.torch_device, peer, *options.parts] for peer in options.peers}
    times = measure({"ours": ours, **peers}, options.rounds)
    own, eager, has_goals = times["ours"], times.get("eager", {}), is_h100(options.torch_device)

    rows, missed = [], False
    for target in csv.DictReader((HERE / "gpu" / "targets.csv").read_text(encoding="utf-8").splitlines()):
        name = target["case"]
        if name not in own:
            continue
        time, copy = own[name], times[options.peers[0]]
        share = own[f"{name} bytes"] / time / (copy["copy bytes"] / copy["copy"])
        misses = [
            has_goals and target["H100 µs"] and time > float(target["H100 µs"]),
            target["of eager"] and name in eager and eager[name] / time < float(target["of eager"]),
            target["of a copy"] and share < float(target["of a copy"]),
        ]
        missed |= any(misses)
        ratios = [f"{times[peer][name] / time:.2f}" if name in times[peer] else "" for peer in peers]
        goals = [target[column] for column in ("H100 µs", "of eager", "of a copy")]
        rows.append([name, f"{time:.1f}", *ratios, f"{share:.2f}", *goals, "missed" if any(misses) else ""])
    header = ["Case", "µs", *(f"Ratio to {peer}" for peer in peers), "Of a copy's rate"]
    table(options.device, [*header, "Goal on an H100", "Least ratio to eager", "Least of a copy", ""], rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
