"""Checks that the `chat` example gives the CPU's greedy tokens on the stand-in for CUDA, and waits once a token.

First: cargo build --features hub,cuda --example chat
Then: scripts/stand_in.sh python scripts/check_chat_device.py
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from check_chat_files import TURN, write_folder
from check_pretrained import verdict

# Wide enough for the products of few rows, and with a conversation that outgrows one split of the keys.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_key_value_heads": 1}
TURNS = [TURN, "And then? " * 10]
FEW, MANY = 4, 10


def chat(command: list[str], device: str, tokens: int) -> tuple[list[str], int]:
    """The tokens of all replies, and how often the host has waited for kernels."""
    done = subprocess.run(
        [*command, "--device", device, "--ids", "--tokens", str(tokens), *TURNS],
        env=os.environ | {"STAND_IN_SAYS_WAITS": "1"},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.split(), len(re.findall("the host waits for kernels", done.stderr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/debug/examples/chat", help="the built example")
    program, verdicts = parser.parse_args().program, []
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), changes={**SIZES, "initializer_range": 0.2})
        for flags in [[], ["--dtype", "f16"], ["--quantize", "q8_0"], ["--quantize", "q4_0"]]:
            command, what = [program, "--model", folder, *flags], " ".join(flags) or "f32"
            (wanted, _), (found, _) = chat(command, "cpu", MANY), chat(command, "cuda", MANY)
            verdicts.append(verdict(found == wanted, f"{what}: the CPU's {len(wanted)} tokens"))
            # That run has checked its new kernels, which waits. Loading may wait too, so only the difference counts.
            (fewer, fewer_waits), (_, waits) = chat(command, "cuda", FEW), chat(command, "cuda", MANY)
            tokens, more = len(found) - len(fewer), waits - fewer_waits
            verdicts.append(verdict(more == tokens > 0, f"{what}: {more} more waits for {tokens} more tokens"))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
