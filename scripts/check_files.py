"""Checks that what the library writes opens in NumPy and safetensors unchanged.

Files go through the `convert` example. With --checkpoint, its casts of that
safetensors file are also compared with PyTorch's, bit for bit.
"""

import argparse
import json
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
INTEGERS = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
SHAPES: list[tuple[int, ...]] = [(), (0, 3), (7,), (3, 5, 2)]

Arrays = dict[str, NDArray[Any]]


def build_convert() -> Path:
    command = ["cargo", "build", "--example", "convert", "--message-format=json"]
    log = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    built = [json.loads(line).get("executable") for line in log.splitlines()]
    return Path(next(path for path in built if path))


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def random_arrays() -> Arrays:
    """Random bits, so NaN payloads and subnormals too, in every dtype and shape."""
    random = np.random.default_rng(0)
    arrays: Arrays = {}
    for dtype in DTYPES:
        for shape in SHAPES:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            bits = random.integers(2 if dtype == "bool" else 256, size=size, dtype="u1")
            array = np.frombuffer(bits.tobytes(), dtype).reshape(shape)
            arrays[f"größe/{dtype} {shape}"] = array
    arrays["fortran"] = np.asfortranarray(random.random((4, 3, 2)))
    return arrays


def assert_same(found: Mapping[str, NDArray[Any]], expected: Arrays) -> None:
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        other = found[name]
        assert (other.dtype, other.shape) == (array.dtype, array.shape), name
        assert other.tobytes() == array.tobytes(), name


def read_safetensors(path: Path) -> Arrays:
    return load_file(path)


def read_metadata(path: Path) -> dict[str, str]:
    file: Any = safe_open(path, "np")
    return dict(file.metadata() or {})


def check_formats(convert: Path, folder: Path) -> None:
    arrays: dict[str, Any] = random_arrays()
    source = folder / "source.npz"
    np.savez(source, **arrays)
    for options in ([], ["--compress"]):
        run(convert, source, folder / "out.npz", *options)
        assert zipfile.ZipFile(folder / "out.npz").testzip() is None
        assert_same(np.load(folder / "out.npz"), arrays)
    for name, array in arrays.items():
        np.save(folder / "source.npy", array)
        run(convert, folder / "source.npy", folder / "out.npy")
        assert_same({name: np.load(folder / "out.npy")}, {name: array})

    arrays = {name: it for name, it in arrays.items() if it.dtype != np.complex128}
    np.savez(source, **arrays)
    run(convert, source, folder / "out.safetensors")
    assert_same(read_safetensors(folder / "out.safetensors"), arrays)

    index = folder / "out.safetensors.index.json"
    run(convert, source, index, "--max-shard-size", "500")
    weight_map = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    shards = {name: read_safetensors(folder / name) for name in weight_map.values()}
    assert len(shards) > 1
    assert_same({name: shards[at][name] for name, at in weight_map.items()}, arrays)


def check_metadata(convert: Path, folder: Path) -> None:
    """Metadata survives a trip through .npz, where NumPy does not see it."""
    metadata = {"format": "pt", "note": 'größe "1"\n'}
    path = folder / "noted.safetensors"
    save_file({"x": np.ones(2, dtype="f4")}, path, metadata)
    run(convert, path, folder / "noted.npz")
    assert_same(np.load(folder / "noted.npz"), {"x": np.ones(2, dtype="f4")})
    run(convert, folder / "noted.npz", path)
    assert read_metadata(path) == metadata


def check_casts(convert: Path, checkpoint: Path, folder: Path) -> None:
    # Imported here, so that the other checks run without PyTorch.
    import torch
    from safetensors.torch import load_file as load_torch

    source = load_torch(checkpoint)
    metadata = read_metadata(checkpoint)
    output = folder / "cast.safetensors"
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2):
        run(convert, checkpoint, output, "--to", str(dtype))
        cast = load_torch(output)
        assert sorted(cast) == sorted(source)
        assert read_metadata(output) == metadata
        for name, tensor in source.items():
            expected = tensor.to(dtype) if tensor.is_floating_point() else tensor
            found = cast[name]
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            ours, theirs = (it.flatten().view(torch.uint8) for it in (found, expected))
            assert torch.equal(ours, theirs), name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--convert", type=Path, help="the example, if already built")
    parser.add_argument("--checkpoint", type=Path, help="a safetensors file to cast")
    arguments = parser.parse_args()
    convert = arguments.convert or build_convert()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        check_formats(convert, folder)
        check_metadata(convert, folder)
        print("NumPy and safetensors agree with what was written")
        if arguments.checkpoint:
            weights = np.random.default_rng(0).normal(size=(300, 500))
            weights *= np.logspace(-44, 37, 500)
            generated = folder / "generated.safetensors"
            save_file({"weights": weights.astype("f4"), "ids": np.arange(5)}, generated)
            check_casts(convert, generated, folder)
            check_casts(convert, arguments.checkpoint, folder)
            print("PyTorch's casts have the same bits")


if __name__ == "__main__":
    main()
