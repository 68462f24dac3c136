"""Checks that `char_lm` resumes exactly, and that `fashion` reaches 89%.

First: cargo build --release --example char_lm --example fashion
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TEXT = Path(__file__).resolve().parent.parent / "LICENSE-APACHE"
SMALL = ["--width", "32", "--context", "16", "--batch", "8", "--steps", "60"]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def resumes_exactly(program: Path, model: str) -> bool:
    """The checkpoints hold the weights, the optimizer, the generator and every step's loss."""
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder) / "whole.safetensors", Path(folder) / "broken.safetensors"
        run(program, TEXT, "--model", model, *SMALL, "--checkpoint", whole)
        run(program, TEXT, "--model", model, *SMALL, "--checkpoint", broken, "--stop-at", "23", "--every", "10")
        stopped = broken.read_bytes()
        run(program, TEXT, "--checkpoint", broken, "--resume")
        same = stopped != broken.read_bytes() == whole.read_bytes()
    print(f"{'ok' if same else 'FAILED'}: a resumed {model} run ends with the checkpoint of an unbroken one")
    return same


def learns_fashion(program: Path, data: str | None) -> bool:
    report = run(program, *(["--data", data] if data else []))
    accuracy = float(re.findall(r"test accuracy: ([\d.]+)%", report)[-1])
    print(f"{'ok' if accuracy >= 89 else 'FAILED'}: fashion reaches {accuracy}%, and must reach 89%")
    return accuracy >= 89


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="target/release/examples", help="the built examples' folder")
    parser.add_argument("--data", help="the folder of Fashion-MNIST, if it is not where Debian puts it")
    parser.add_argument("--only", choices=["char_lm", "fashion"], help="check one example")
    options = parser.parse_args()
    verdicts = []
    if options.only != "fashion":
        verdicts += [resumes_exactly(options.programs / "char_lm", model) for model in ("lstm", "transformer")]
    if options.only != "char_lm":
        verdicts.append(learns_fashion(options.programs / "fashion", options.data))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
