#!/usr/bin/env python3
"""Runs the `chat` example beside llama.cpp on the same GGUF files, and prints a Markdown table.

It needs llama-bench and llama-perplexity, built for this processor, and Linux for the memory. `README.md` says how to
make the files.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from runner import CACHE, HERE, Command, output

# The least ratios of speed, the most memory beside the file's size, and the most difference in perplexity.
PROMPT, DECODING, MEMORY, PERPLEXITY = 1.0, 1.3, 1.2, 0.01


def build() -> Path:
    target, manifest = CACHE / "chat" / "target", HERE.parent / "Cargo.toml"
    options = ["--features", "hub", "--example", "chat", "--manifest-path", str(manifest), "--target-dir", str(target)]
    output(["cargo", "build", "--release", "-q", *options])
    return target / "release" / "examples" / "chat"


def run(command: Command, threads: int) -> tuple[str, float]:
    """All that a program prints, and its peak of resident memory in MB."""
    environment = {**os.environ, "TENSOR_CORE_THREADS": str(threads)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as process:
        assert process.stdout
        text = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{' '.join(command)}` failed:\n{text[-2000:]}")
    return text, usage.ru_maxrss * 1024 / 1e6


def number(pattern: str, text: str) -> float:
    found = re.search(pattern + r"\s*([\d.]+)", text)
    return float(found[1]) if found else sys.exit(f"{pattern!r} is missing from:\n{text[-2000:]}")


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.chat = options.chat or build()
        self.missed = 0

    def row(self, model: Path, what: str, ours: float, theirs: float, target: str, met: bool) -> None:
        self.missed += not met
        cells = [
            model.name,
            what,
            f"{ours:.4g}",
            f"{theirs:.4g}",
            f"{ours / theirs:.3f}",
            target,
            "yes" if met else "no",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    def ours(self, model: Path, *arguments: str) -> tuple[str, float]:
        return run([str(self.chat), "--model", str(model), *arguments], self.options.threads)

    def theirs(self, tool: str, model: Path, *arguments: str) -> tuple[str, float]:
        threads = self.options.threads
        return run([str(self.options.llama_cpp / tool), "-m", str(model), "-t", str(threads), *arguments], threads)

    def speed(self, model: Path) -> None:
        """The two take turns, so that a slow spell of the machine does not fall on one alone."""
        ours, theirs, memory = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
        for _ in range(self.options.rounds):
            text, memory[0] = self.ours(model, "--benchmark", "2")
            cache = number("cache bytes", text)
            ours = [max(best, number(name, text)) for best, name in zip(ours, ["prompt", "decoding"], strict=True)]
            text, memory[1] = self.theirs("llama-bench", model, "-p", "128", "-n", "128", "-r", "2", "-o", "jsonl")
            tests = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
            theirs = [max(best, *test["samples_ts"]) for best, test in zip(theirs, tests, strict=True)]
        for at, (what, least) in enumerate([("prompt", PROMPT), ("decoding", DECODING)]):
            self.row(model, f"{what}, tokens/s", ours[at], theirs[at], f"≥ {least}", ours[at] >= least * theirs[at])
        most = (MEMORY * model.stat().st_size + cache) / 1e6
        self.row(model, "memory, MB", memory[0], memory[1], f"≤ {most:.0f} MB", memory[0] <= most)

    def perplexity(self, model: Path, text: Path) -> None:
        ours = number("perplexity", self.ours(model, "--perplexity", str(text))[0])
        report, _ = self.theirs("llama-perplexity", model, "-f", str(text), "-c", "512", "--no-escape")
        theirs = number("Final estimate: PPL =", report)
        self.row(model, "perplexity", ours, theirs, f"1 ± {PERPLEXITY}", abs(ours / theirs - 1) <= PERPLEXITY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--text", type=Path, help="also compare the perplexity on this text, of 1,024 tokens or more")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 leaves out speed and memory")
    parser.add_argument("--chat", type=Path, help="the example, if it is built already")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    options = parser.parse_args()
    comparison = Comparison(options)
    print("| File | Measure | Ours | llama.cpp | Ratio | Target | Met |\n|---|---|--:|--:|--:|---|---|")
    for model in options.models:
        if options.rounds:
            comparison.speed(model)
        if options.text:
            comparison.perplexity(model, options.text)
    return int(options.check and comparison.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
