"""Records tests/fixtures/io with NumPy, safetensors and PyTorch themselves.

tests/fixtures/io/written is left alone: it holds this library's own early output.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from numpy.lib import format as npy
from numpy.typing import NDArray

OUT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "io"
INTEGERS = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


def sample(dtype: str) -> NDArray[Any]:
    """A (2, 3) array; `sample` in tests/io/support.rs builds the same one."""
    values: list[Any]
    if dtype == "bool":
        values = [True, False, False, True, True, False]
    elif dtype in INTEGERS:
        values = [np.iinfo(dtype).min, 1, 2, 3, 100, np.iinfo(dtype).max]
    elif dtype in FLOATS:
        values = [-0.0, 1.5, -2.25, 2.0**-14, 1024.0, np.inf]
    else:
        values = [complex(k, -0.5 * k - 1) for k in range(6)]
    return np.array(values, dtype=dtype).reshape(2, 3)


def record_npy() -> None:
    grid = np.arange(6, dtype="i1").reshape(2, 3)
    np.save(OUT / "fortran.npy", np.asfortranarray(grid))
    cube = np.arange(24, dtype=">f4").reshape(2, 3, 4)
    np.save(OUT / "fortran_big_endian.npy", np.asfortranarray(cube))
    np.save(OUT / "big_endian.npy", np.array([1, 258], dtype=">i2"))
    np.save(OUT / "scalar.npy", np.array(2.5))
    np.save(OUT / "empty.npy", np.zeros((0, 3), dtype="f4"))
    for dtype in ("bool", "uint8", "int8"):
        np.save(OUT / f"{dtype}.npy", sample(dtype))
    for major in (2, 3):
        with (OUT / f"v{major}.npy").open("wb") as file:
            npy.write_array(file, sample("float32"), version=(major, 0))
    with (OUT / "appended.npy").open("wb") as file:
        np.save(file, sample("int16"))
        np.save(file, sample("float64"))
    np.save(OUT / "object.npy", np.array([{}, None]))
    np.save(OUT / "string.npy", np.array(["a", "bc"]))
    np.save(OUT / "structured.npy", np.zeros(2, dtype=[("a)'", "f4"), ("b", "i2", 2)]))


def record_npz() -> None:
    arrays: dict[str, Any] = {dtype: sample(dtype) for dtype in DTYPES}
    np.savez(OUT / "stored.npz", **arrays)
    np.savez_compressed(OUT / "deflated.npz", **arrays)
    swapped: dict[str, Any] = {
        name: np.asfortranarray(array.astype(array.dtype.newbyteorder(">"))) for name, array in arrays.items()
    }
    np.savez_compressed(OUT / "swapped.npz", **swapped)
    np.savez(OUT / "nothing.npz")
    np.savez_compressed(OUT / "zeros.npz", np.zeros(1 << 20, dtype="f4"))
    mixed: dict[str, Any] = {"labels": np.array(["cat"]), "größe/x": sample("int32")}
    np.savez(OUT / "mixed.npz", **mixed)
    # Lowering the threshold gives a small file the records of one past 4 GB.
    limit = vars(zipfile)["ZIP64_LIMIT"]
    vars(zipfile)["ZIP64_LIMIT"] = 1
    np.savez(OUT / "zip64.npz", int64=sample("int64"), float32=sample("float32"))
    vars(zipfile)["ZIP64_LIMIT"] = limit


def record_safetensors() -> None:
    tensors = {name: torch.from_numpy(sample(name)) for name in DTYPES[:-1]}
    tensors["bfloat16"] = tensors["float32"].bfloat16()
    metadata = {"format": "pt", "note": 'größe "1"\n'}
    safetensors.torch.save_file(tensors, OUT / "all.safetensors", metadata)

    edges = {"empty": np.zeros((0, 3), dtype="f4"), "scalar": np.array(7, dtype="i8")}
    safetensors.numpy.save_file(edges, OUT / "edges.safetensors")
    safetensors.numpy.save_file(edges, OUT / "empty_metadata.safetensors", {})
    safetensors.numpy.save_file({}, OUT / "only_metadata.safetensors", {"a": "b"})
    safetensors.numpy.save_file({}, OUT / "nothing.safetensors")
    float8 = {
        "codes": torch.tensor([1.0, -2.0, 0.5]).to(torch.float8_e4m3fn),
        "float32": tensors["float32"],
    }
    safetensors.torch.save_file(float8, OUT / "float8.safetensors")

    (OUT / "sharded").mkdir(exist_ok=True)
    some = {name: tensors[name] for name in ("float32", "int64", "bool", "bfloat16")}
    save_torch_state_dict(some, OUT / "sharded", max_shard_size=50)
    index = json.loads((OUT / "sharded/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1


def record_pickles() -> None:
    state = {"w": torch.ones(1)}
    torch.save(state, OUT / "torch.pt")
    torch.save(state, OUT / "torch_legacy.pt", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    record_npy()
    record_npz()
    record_safetensors()
    record_pickles()
