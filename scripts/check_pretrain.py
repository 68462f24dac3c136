"""Checks the example `pretrain`: resuming after a kill, passes and ranks, its refusals, and the 124M model in a dry run.

First: cargo build --features cuda,mpi --example pretrain
With --generate, which needs torch and transformers, it also loads a checkpoint there and in the example `generate`.
"""

import argparse
import csv
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEXT = ROOT / "LICENSE-APACHE"
TINY = shlex.split("--width 16 --heads 2 --layers 1 --context 8 --batch 4 --rate 0.02 --length 12")
MPIRUN = ["mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def run(*command: str | Path, fails: bool = False) -> str:
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | AS_ROOT, check=False)
    if bool(done.returncode) != fails:
        sys.exit(f"FAILED: {' '.join(map(str, command))} has status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def verdict(passes: bool, claim: str) -> bool:
    print(f"{'ok' if passes else 'FAILED'}: {claim}")
    return passes


def losses(report: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", report)]


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix in (".json", ".safetensors")}


def resumes(program: Path, folder: Path, optimizer: str) -> bool:
    whole, broken = folder / f"{optimizer}-whole", folder / f"{optimizer}-broken"
    command: list[str | Path] = [program, TEXT, *TINY, "--steps", "40", "--optimizer", optimizer]
    learnt = losses(run(*command, "--checkpoint", whole))[-1]
    # A report's line comes just before its save, so the kill often falls within that.
    with subprocess.Popen([*command, "--checkpoint", broken, "--every", "3"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        next(line for line in process.stdout if line.startswith(b"step 6:"))
        process.kill()
    killed = contents(broken)
    run(program, TEXT, "--checkpoint", broken, "--resume", "--length", "0")
    same = killed != contents(broken) == contents(whole)
    # Uniform guesses have a loss of 5.55.
    return verdict(same and learnt < 4, f"{optimizer} reaches {learnt}, and a killed run ends with the same files")


def divides_batches(program: Path) -> bool:
    command: list[str | Path] = [program, TEXT, *TINY, "--steps", "6", "--every", "3", "--dtype", "f32"]
    whole, passes, ranks = map(
        losses, (run(*command), run(*command, "--accumulate", "4"), run(*MPIRUN, *command, "--accumulate", "2"))
    )
    close = all(math.dist(whole, other) < 2e-3 for other in (passes, ranks))
    return verdict(close and len(whole) == 2, f"one pass has {whole}, four have {passes}, and two ranks {ranks}")


def refuses(program: Path, folder: Path) -> bool:
    kept, command = folder / "kept", [str(program), str(TEXT), *TINY, "--steps", "2"]
    run(*command, "--checkpoint", kept)
    before = contents(kept)
    reports = {
        "add --resume": run(*command, "--checkpoint", kept, fails=True),
        "another text": run(program, ROOT / "LICENSE-MIT", "--checkpoint", kept, "--resume", fails=True),
        "multiple of --accumulate": run(*command, "--accumulate", "3", fails=True),
        "a context of 60000 needs": run(program, TEXT, "--context", "60000", fails=True),
        "try a lower --rate": run(*["1e30" if flag == "0.02" else flag for flag in command], fails=True),
    }
    wrong = [report for words, report in reports.items() if words not in report]
    return verdict(not wrong and contents(kept) == before, f"bad input is named, and loses nothing {wrong or ''}")


def keeps_budgets(program: Path) -> bool:
    flags = shlex.split("--size 124m --tokenizer bytes --device cuda --steps 6 --log 3 --length 0")
    report = run(ROOT / "scripts/dry_run.sh", program, TEXT, *flags)
    with open(ROOT / "bench/gpu/targets.csv") as file:
        budget = next(row for row in csv.DictReader(file) if row["case"] == "model/gpt2_train")
    launches, waits, peak = map(int, re.findall(r"(\d+) launches a step, (\d+) waits .* (\d+) MiB", report)[0])
    within = launches <= int(budget["launches"]) and peak <= int(budget["peak MiB"]) and waits == 2
    claim = f"the 124M model has {launches} launches a step, {peak} MiB, and {waits} waits for 2 logs"
    return verdict(within and "124475904 parameters" in report, claim)


def loads_elsewhere(program: Path, generate: Path, folder: Path, name: str) -> bool:
    """The text that it writes is the same in all three, and so is its loss on the validation text in two."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    saved, prompt = Path(tempfile.mkdtemp(dir=folder)), "Thé Work"
    flags = shlex.split("--width 16 --heads 2 --layers 2 --context 24 --batch 2 --steps 8 --rate 0.02 --dtype f32")
    greedy = ["--prompt", prompt, "--length", "8", "--temperature", "0"]
    report = run(program, TEXT, *flags, *greedy, "--tokenizer", name, "--checkpoint", saved)
    model, loading = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(saved)
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[0]
    held_out = tokens[-(len(tokens) // 10) :]
    count = (len(held_out) - 1) // 24
    pieces = held_out.unfold(0, 25, (len(held_out) - 1) // count)[:count]
    loss = torch.nn.functional.cross_entropy(model(pieces[:, :-1]).logits.mT, pieces[:, 1:]).item()
    written = model.generate(tokenizer(prompt, return_tensors="pt").input_ids, max_new_tokens=8, do_sample=False)[0]
    ids = run(generate, prompt, "--model", saved, "--tokens", "8", "--ids").splitlines()[0].split()
    sample = "".join(f"  | {line}\n" for line in tokenizer.decode(written).splitlines())
    same = list(map(int, ids)) == written[-8:].tolist() and sample in report
    passes = same and abs(loss - losses(report)[-1]) < 1e-3 and not any(loading.values())
    return verdict(passes, f"with {name}, Transformers has the loss {loss:.3f} for our {losses(report)[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default="target/debug/examples", help="the built examples' folder")
    parser.add_argument("--generate", action="store_true", help="both examples must have the feature hub too")
    options = parser.parse_args()
    program = options.programs.resolve() / "pretrain"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        verdicts = [resumes(program, folder, optimizer) for optimizer in ("adamw", "muon")]
        verdicts += [divides_batches(program), refuses(program, folder), keeps_budgets(program)]
        for tokenizer in ("bytes", "openai-community/gpt2") if options.generate else ():
            verdicts.append(loads_elsewhere(program, program.with_name("generate"), folder, tokenizer))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
