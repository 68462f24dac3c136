"""Check exported programs with onnx.checker, and ONNX Runtime's results against the eager ones.

The tests fill the folder when TENSOR_CORE_ONNX_DIR names it:

    TENSOR_CORE_ONNX_DIR=$PWD/target/onnx cargo test --test jit --test conformance
    python scripts/check_onnx.py target/onnx

Each subfolder holds program.onnx and one .npz per case, with the inputs and outputs by name.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import TensorProto, helper

# Of each element's size, or of the tensor's typical size for an element near zero, where terms cancel.
# The half types compute in float32 on both sides, so they differ by one last place at most.
TOLERANCES: dict[int, float] = {
    TensorProto.DOUBLE: 1e-12,
    TensorProto.FLOAT: 1e-5,
    TensorProto.FLOAT16: 2**-10,
    TensorProto.BFLOAT16: 2**-7,
    TensorProto.FLOAT8E4M3FN: 0.0,
    TensorProto.FLOAT8E5M2: 0.0,
}
NOT_IN_NUMPY = (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)

# The most nodes that ONNX Runtime's optimiser may leave. PyTorch's export of ResNet-18 comes to 25.
NODE_LIMITS: dict[str, int] = {"resnet18": 30}


def optimised_ops(path: Path) -> list[str]:
    """The ops that ONNX Runtime runs for a program, with its default settings."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = f"{folder}/optimised.onnx"
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def with_numpy_ends(model: onnx.ModelProto) -> dict[str, str]:
    """Make bfloat16 and float8 inputs and outputs float32, as the cases are. Returns the new names by the old."""
    graph = model.graph
    names = {value.name: value.name for value in [*graph.input, *graph.output]}
    for is_input, values in [(True, graph.input), (False, graph.output)]:
        for value in values:
            if (dtype := value.type.tensor_type.elem_type) not in NOT_IN_NUMPY:
                continue
            inner, outer = value.name, f"{value.name}:float32"
            if is_input:
                graph.node.insert(
                    0,
                    helper.make_node("Cast", [outer], [inner], to=dtype, saturate=int(dtype != TensorProto.FLOAT8E5M2)),
                )
            else:
                graph.node.append(helper.make_node("Cast", [inner], [outer], to=TensorProto.FLOAT))
            names[inner] = value.name = outer
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return names


def difference(got: NDArray[Any], wanted: NDArray[Any], tolerance: float | None) -> str | None:
    """Describe where two results disagree, if they do."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"got {got.dtype} {got.shape}, wanted {wanted.dtype} {wanted.shape}"
    same = got == wanted
    if tolerance is not None:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(wanted)
        typical = min(1.0, float(np.abs(wanted[finite]).max(initial=0.0)))
        with np.errstate(invalid="ignore", over="ignore"):
            close = np.abs(got - wanted) <= tolerance * np.maximum(np.abs(wanted), typical)
        same = same | (finite & close) | (np.isnan(got) & np.isnan(wanted))
    wrong = np.flatnonzero(~same)[:4]
    if wrong.size == 0:
        return None
    return f"at {wrong.tolist()} got {got.ravel()[wrong].tolist()}, wanted {wanted.ravel()[wrong].tolist()}"


def failures(folder: Path, exact: bool) -> Iterator[str]:
    """Check one program on each of its cases."""
    model = onnx.load(folder / "program.onnx")
    onnx.checker.check_model(model, full_check=True)
    inputs = [value.name for value in model.graph.input]
    outputs = {value.name: value.type.tensor_type.elem_type for value in model.graph.output}
    names = with_numpy_ends(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    if (limit := NODE_LIMITS.get(folder.name)) and len(ops := optimised_ops(folder / "program.onnx")) > limit:
        yield f"it is optimised to {len(ops)} nodes, not {limit} or fewer: {' '.join(ops)}"
    cases = sorted(folder.glob("*.npz"))
    if not cases:
        yield "it has no cases"
    for path in cases:
        with np.load(path) as case:
            results = session.run(
                [names[name] for name in outputs],
                {names[name]: case[name] for name in inputs},
            )
            for (name, dtype), result in zip(outputs.items(), results, strict=True):
                tolerance = 0.0 if exact and dtype in TOLERANCES else TOLERANCES.get(dtype)
                if problem := difference(result, case[name], tolerance):
                    yield f"case {path.stem}, {name}: {problem}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the tests exported their programs")
    parser.add_argument(
        "pattern",
        nargs="?",
        default="*",
        help="check only the programs whose name matches",
    )
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    folders = sorted(path.parent for path in arguments.folder.glob(f"{arguments.pattern}/program.onnx"))
    failed = 0
    for folder in folders:
        # ONNX Runtime's errors have no base class of their own.
        try:
            problems = list(failures(folder, exact=folder.name.startswith("cast-")))
        except Exception as error:  # noqa: BLE001
            problems = [f"{type(error).__name__}: {error}"]
        for problem in problems:
            print(f"{folder.name}: {problem}", flush=True)
        failed += bool(problems)
    print(f"{len(folders) - failed} of {len(folders)} programs agree with ONNX Runtime {onnxruntime.__version__}")
    return 1 if failed or not folders else 0


if __name__ == "__main__":
    sys.exit(main())
