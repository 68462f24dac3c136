"""Checks that `fashion`, and `char_lm` as a Transformer, train in bf16 on a device with the CPU's losses.

The runs are short, so that the stand-in driver takes seconds: scripts/test_devices.sh examples
"""

import argparse
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

TEXT = Path(__file__).resolve().parent.parent / "LICENSE-APACHE"
FLAGS = {
    "fashion": "--epochs 3 --batch 10 --rate 3e-4",
    "char_lm": "--model transformer --width 64 --heads 1 --layers 1 --context 16 --batch 4 --steps 6 --every 2 --length 2",
}
# Parts of the names of kernels that must run. Without cuDNN, `im2col` would.
KERNELS = {"fashion": ["norm_apply_backward", "max_pool_backward"], "char_lm": ["flash_attention_backward"]}
# One rounding to bf16, and half of the last digit that each side prints.
RELATIVE, ABSOLUTE = 2**-8, 1e-3


def write_images(folder: Path, part: str, count: int) -> None:
    """Noise with a bright band of rows, whose place gives the class."""
    numbers = random.Random(count)
    labels = [i % 10 for i in range(count)]
    bright = (row // 2 == label + 2 for label in labels for row in range(28) for _ in range(28))
    pixels = bytes(numbers.randrange(96) + 128 * is_bright for is_bright in bright)
    (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + pixels)
    (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + bytes(labels))


def losses(command: list[str | Path], device: str, texts: str) -> list[float]:
    """The stand-in writes the text of each kernel into the folder `texts`."""
    command = [*command, "--dtype", "bf16", "--device", device]
    report = subprocess.check_output(command, encoding="utf-8", env={**os.environ, "STAND_IN_TEXTS": texts})
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", report)]


def agrees(name: str, command: list[str | Path], device: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        here, there = losses(command, "cpu", folder), losses(command, device, folder)
        texts = "".join(file.read_text() for file in Path(folder).iterdir())
    kernels = " ".join(sorted(set(re.findall(r"define NAME (\w+)", texts))))
    if "STAND_IN" in os.environ and ("im2col" in kernels or not all(part in kernels for part in KERNELS[name])):
        print(f"FAILED: {name} takes a slow path, with {kernels}")
        return False
    close = all(abs(a - b) <= RELATIVE * a + ABSOLUTE for a, b in zip(here, there, strict=True))
    passes = close and there[-1] < 0.9 * there[0]
    print(f"{'ok' if passes else 'FAILED'}: {name} has the losses {there} on {device}, and {here} on the CPU")
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="target/debug/examples", help="the built examples' folder")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder, "train", 20)
        write_images(folder, "t10k", 10)
        inputs: dict[str, list[str | Path]] = {"fashion": ["--data", folder], "char_lm": [TEXT]}
        verdicts = [
            agrees(example, [options.programs / example, *inputs[example], *flags.split()], options.device)
            for example, flags in FLAGS.items()
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
