"""Run the node tests of the onnx package through examples/onnx.

    cargo build --features onnx,linalg --example onnx
    python scripts/check_onnx_nodes.py target/debug/examples/onnx

The tests are generated into a temporary folder. Each that has plain numeric tensors must give the expected outputs,
both in its first run and in its third, which is fused, or else be refused at loading.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

LEAST_PASSES = 1400

CODES = {
    helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)): code
    for name, code in (
        pair.split(":")
        for pair in [
            "BOOL:BOOL",
            "UINT8:U8",
            "UINT16:U16",
            "UINT32:U32",
            "UINT64:U64",
            "INT8:I8",
            "INT16:I16",
            "INT32:I32",
            "INT64:I64",
            "FLOAT16:F16",
            "BFLOAT16:BF16",
            "FLOAT:F32",
            "DOUBLE:F64",
            "COMPLEX64:C64",
            "FLOAT8E4M3FN:F8_E4M3",
            "FLOAT8E5M2:F8_E5M2",
        ]
    )
}

# Their expected values are NumPy's random draws, so only dtypes and shapes are compared.
RANDOM = re.compile(r"test_bernoulli|test_training_dropout(?!_zero_ratio)")

# The reference rounds every step in a half type, and we compute in float32.
HALF_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}


def write_tensors(path: Path, tensors: dict[str, NDArray[Any]]) -> None:
    """As safetensors, whose own package has no bfloat16 or float8 for NumPy."""
    header, data = {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    file, dtypes = path.read_bytes(), {code: dtype for dtype, code in CODES.items()}
    start = 8 + int.from_bytes(file[:8], "little")
    return {
        name: np.frombuffer(file[start:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(file[8:start]).items()
        if name != "__metadata__"
    }


def as_array(value: Any) -> NDArray[Any]:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def difference(case: Any, actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"it is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    if expected.dtype.kind in "biu":
        close = actual == expected
    else:
        rtol = max(case.rtol, HALF_TOLERANCES.get(expected.dtype.name, 0.0))
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        close = np.isclose(actual.astype(wide), expected.astype(wide), rtol, case.atol, equal_nan=True)
    if close.all() or RANDOM.match(case.name):
        return None
    return f"{(~close).sum()} of {close.size} differ, as in {actual[~close][:3]} for {expected[~close][:3]}"


def excuse(case: Any, inputs: dict[str, NDArray[Any]], name: str, actual: NDArray[Any]) -> tuple[str, str] | None:
    """An expanded test keeps its operator's expected values, even where the spelled-out graph must round them away."""
    if "_expanded" in case.name:
        references: Any = ReferenceEvaluator(case.model).run([name], inputs)
        if not difference(case, actual, references[0]):
            return "unreachable", "onnx's own evaluator gives what we give"
    return None


def run(program: Path, case: Any, folder: Path) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    model, given, made = folder / "model.onnx", folder / "in.safetensors", folder / "out.safetensors"
    model.unlink(missing_ok=True)
    model.write_bytes(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        arrays = {port.name: as_array(value) for port, value in zip(case.model.graph.input, inputs, strict=False)}
        given.unlink(missing_ok=True)
        write_tensors(given, {name: array for name, array in arrays.items() if array.dtype in CODES})
        for runs in ["1", "3"]:
            made.unlink(missing_ok=True)
            command: list[str | Path] = [program, model, "--inputs", given, "--outputs", made, "--repeat", runs]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
            if "panicked" in done.stderr or done.returncode not in (0, 1):
                return "panicked", done.stderr.strip()
            if done.returncode:
                _, is_refused, lacks = done.stderr.strip().partition("tensor-core lacks: ")
                return ("refused", lacks) if is_refused else ("failed", done.stderr.strip())
            results = read_tensors(made)
            for port, expected in zip(case.model.graph.output, outputs, strict=True):
                if fault := difference(case, results[port.name], as_array(expected)):
                    return excuse(case, arrays, port.name, results[port.name]) or (
                        "wrong",
                        f"{port.name}, run {runs}: {fault}",
                    )
    return "passed", ""


def is_plain(case: Any) -> bool:
    types = [port.type for port in [*case.model.graph.input, *case.model.graph.output]]
    return all(each.HasField("tensor_type") and each.tensor_type.elem_type != TensorProto.STRING for each in types)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="the built example")
    parser.add_argument("--only", default="", help="a regular expression for the names of the tests to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    from onnx.backend.test.case.node import collect_testcases

    cases = [case for case in collect_testcases(None) if is_plain(case) and re.search(options.only, case.name)]
    outcomes: Counter[str] = Counter()
    refusals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            outcome, remark = run(options.program, case, Path(folder))
            outcomes[outcome] += 1
            if outcome == "refused":
                refusals[remark] += 1
            elif outcome not in ("passed", "unreachable"):
                print(f"{case.name} {outcome}: {remark}")
    for lacks, count in refusals.most_common():
        print(f"{count:4} refused for {lacks}")
    print(f"Of {len(cases)} node tests of onnx {onnx.__version__}:", ", ".join(f"{n} {o}" for o, n in outcomes.items()))
    is_enough = outcomes["passed"] >= (1 if options.only else LEAST_PASSES)
    return 0 if is_enough and set(outcomes) <= {"passed", "refused", "unreachable"} else 1


if __name__ == "__main__":
    sys.exit(main())
