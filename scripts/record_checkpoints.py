"""Records the folders of tests/fixtures/io with PyTorch, Paddle and gguf themselves.

Name the ones to record, since they may live in different environments: record_checkpoints.py torch gguf
"""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import mmap
import pickle
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

OUT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "io"
INTEGERS = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class State:
    weight: object
    step: int
    owner: object = None


@dataclasses.dataclass(slots=True)
class Slots:
    bias: object


class Split(enum.Enum):
    TRAIN = "train"
    TEST = 2


class Reduced:
    def __init__(self, *parts: object) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Reduced, self.parts


def samples() -> dict[str, NDArray[Any]]:
    """The arrays that `sample` in tests/io/support.rs builds."""
    values: dict[str, list[Any]] = {"bool": [True, False, False, True, True, False]}
    values |= {name: [np.iinfo(name).min, 1, 2, 3, 100, np.iinfo(name).max] for name in INTEGERS}
    values |= {f"float{bits}": [-0.0, 1.5, -2.25, 2.0**-14, 1024.0, np.inf] for bits in (16, 32, 64)}
    values |= {f"complex{bits}": [complex(k, -0.5 * k - 1) for k in range(6)] for bits in (64, 128)}
    return {name: np.array(row, dtype=name).reshape(2, 3) for name, row in values.items()}


def record_torch(out: Path) -> None:
    import torch

    def save_both(name: str, value: object) -> None:
        torch.save(value, out / f"{name}.pt")
        torch.save(value, out / f"{name}_older.pt", _use_new_zipfile_serialization=False)

    dtypes = {name: torch.from_numpy(array) for name, array in samples().items()}
    dtypes["bfloat16"] = dtypes["float32"].bfloat16()
    save_both("dtypes", dtypes)
    save_both("float8", {name: dtypes["float32"].to(getattr(torch, name)) for name in ("float8_e4m3fn", "float8_e5m2")})

    grid = torch.arange(12.0).reshape(3, 4)
    noted = torch.nn.Parameter(grid[2])
    noted.note = "kept by PyTorch alone"
    pairs = torch.tensor([1 + 2j, 3 - 4j])
    views = {
        "grid": grid,
        "tied": grid,
        "transposed": grid.t(),
        "inner": grid[1:, 1::2],
        "expanded": grid[0, 1:3].expand(3, 2),
        "windows": grid[0].unfold(0, 2, 1),
        "scalar": grid[2, 3],
        "empty": grid[3:],
        "parameter": torch.nn.Parameter(grid[1]),
        "noted": noted,
        "buffer": torch.nn.Buffer(grid[0]),
        "conjugate": pairs.conj(),
        "negated": pairs.conj().imag.clone()._neg_view(),
    }
    save_both("views", views)
    save_both("lone", torch.tensor([1, 2, 3]))

    shared = [torch.tensor(1.5)]
    nested = {
        "state_dict": collections.OrderedDict([("0.weight", torch.tensor([[2.0]]))]),
        "optimizer": {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"betas": (0.9, 1e-8), "fused": None}]},
        "twice": [shared, shared],
        "default": collections.defaultdict(list, {(1, "a"): [torch.tensor(4.0)]}),
        "epoch": 7,
        "integers": [-1, 300, -(2**31) - 1, 2**64, -(2**70)],
        "done": False,
        "note": "größe\n" * 60,
        "arguments": argparse.Namespace(rate=0.1, hidden=torch.ones(2, dtype=torch.int16)),
        "skipped": [np.float64(0.5), np.arange(300), {1, 2}, frozenset([3]), b"\xff", torch.float16, range(3)],
    }
    torch.save(nested, out / "nested_older.pt", _use_new_zipfile_serialization=False)
    for protocol in (2, 3, 4, 5):
        torch.save(nested, out / f"nested_{protocol}.pt", pickle_protocol=protocol)

    torch.save(torch.nn.ReLU(), out / "model.pt")
    torch.save({"model": torch.nn.Linear(1, 1), "epoch": 1}, out / "model_in_dict.pt")
    named = {"pair": Pair(torch.ones(1), {"w": torch.zeros(1)}), "max": torch.tensor([[3.0, 5.0]]).max(1)}
    torch.save(named, out / "named_tuples.pt")
    (out / "dumped.pkl").write_bytes(pickle.dumps({"w": torch.ones(1)}))
    odd = {
        "dense": torch.ones(1),
        "model": torch.nn.ReLU(),
        "sparse": torch.ones(1).to_sparse(),
        "meta": torch.ones(1, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint32),
        "exponents": torch.ones(1).to(torch.float8_e8m0fnu),
    }
    torch.save(odd, out / "odd.pt")
    del odd["model"]  # The older format would copy the class's source.
    torch.save(odd, out / "odd_older.pt", _use_new_zipfile_serialization=False)

    weight_map: dict[str, str] = {}
    for number, names in enumerate([["float32", "int64"], ["bool"]], 1):
        shard = f"pytorch_model-{number:05}-of-00002.bin"
        torch.save({name: dtypes[name] for name in names}, out / shard, _use_new_zipfile_serialization=number == 1)
        weight_map |= dict.fromkeys(names, shard)
    (out / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    # Zipped again by another program, with the data as a big-endian machine would have it.
    with (
        zipfile.ZipFile(out / "views.pt") as old,
        zipfile.ZipFile(out / "views_big.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            data = b"big" if name.endswith("byteorder") else old.read(name)
            new.writestr(name, np.frombuffer(data, "u4").byteswap().tobytes() if "/data/" in name else data)
    assert all(torch.equal(views[name], value) for name, value in torch.load(out / "views_big.pt").items())
    torch.serialization.set_crc32_options(False)
    torch.save(views, out / "views_unchecked.pt")


def record_objects(out: Path) -> None:
    """Each tensor or array holds one number, which counts up in the order that tests/io/objects.rs lists them."""
    import torch

    def save_all(name: str, value: object) -> None:
        torch.save(value, out / f"{name}_older.pt", _use_new_zipfile_serialization=False)
        for protocol in (2, 5):
            torch.save(value, out / f"{name}_{protocol}.pt", pickle_protocol=protocol)
        with (
            zipfile.ZipFile(out / f"{name}_2.pt") as old,
            zipfile.ZipFile(out / f"{name}_deflated.pt", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for member in old.namelist():
                new.writestr(member, old.read(member))

    number = (torch.tensor([float(n)]) for n in range(100)).__next__
    keys: list[object] = [
        np.int64(-3),
        np.uint8(200),
        np.float32(0.5),
        np.bool_(False),
        np.str_("größe" * 20),
        b"raw",
        None,
    ]
    keys += [PurePosixPath("/data/a.png"), Split.TRAIN, Split.TEST, (np.int16(7), "x"), torch.float16, frozenset([1])]
    save_all("keys", {key: number() for key in keys})

    number = (torch.tensor([float(n)]) for n in range(100)).__next__
    state = State(number(), 7)
    state.owner = argparse.Namespace(state=state, slots=Slots(number()))
    noted = torch.nn.Parameter(number())
    objects: dict[str, object] = {
        "state": state,
        "noted": noted,
        "queue": collections.deque([number()]),
        "array": number().numpy(),
    }
    noted.master = number()
    objects |= {"set": {number()}, "reduced": Reduced("name", number()), "by_tensor": {number(): number()}}
    objects |= {"partial": functools.partial(torch.add, other=number()), "storage": number().storage()}
    save_all("objects", objects | {"best": np.float64(0.25), "settings": argparse.Namespace(rate=0.1)})
    torch.save(State(torch.ones(1), 1), out / "root.pt")

    cube = np.arange(600, dtype="i2").reshape(2, 3, 100)
    save_all("arrays", samples() | {"fortran": np.asfortranarray(cube), "big": cube.astype(">i2")})
    odd: dict[str, object] = {
        "words": np.array(["a"]),
        "ragged": np.array([{"w": torch.ones(1)}, None]),
        "masked": np.ma.ones(2),
    }
    torch.save(odd | {"inner": State(torch.nn.Linear(1, 1), 1), "dense": torch.ones(1)}, out / "odd.pt")
    torch.jit.script(torch.nn.Linear(1, 1)).save(out / "script.pt")

    torch.save({"w": torch.zeros(3)}, out / "edited.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        torch.load(out / "edited.pt", mmap=True)["w"] += 1
    assert torch.load(out / "edited.pt")["w"].tolist() == [1, 1, 1]


def record_split(out: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(out / "model.gguf", "llama", split_max_tensors=2, small_first_shard=True)
    for name in ("int8", "float16", "float32"):
        writer.add_tensor(name, samples()[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def record_paddle(out: Path) -> None:
    import paddle

    lacking = ("uint16", "uint32", "uint64")
    dtypes = {name: paddle.to_tensor(array) for name, array in samples().items() if name not in lacking}
    dtypes["bfloat16"] = dtypes["float32"].astype("bfloat16")
    every_byte = paddle.to_tensor(np.arange(256, dtype="u1"))
    seven = paddle.to_tensor([7], "int32")
    for protocol in (2, 3, 4):
        paddle.save(dtypes, str(out / f"dtypes_{protocol}.pdparams"), protocol=protocol)
        nested = {
            "model": {"b": every_byte, "none": paddle.zeros([0, 2])},
            "list": [paddle.to_tensor(2.5), seven.value().get_tensor()],
            "epoch": 3,
            "words": np.array(["a"]),
        }
        paddle.save(nested, str(out / f"nested_{protocol}.pdopt"), protocol=protocol)
    paddle.save(paddle.to_tensor([1, 2, 3]), str(out / "lone.pdtensor"))

    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Linear(4, 2))
    x = paddle.randn([5, 3])
    model(x)
    model.eval()
    paddle.save(model.state_dict(), str(out / "model.pdparams"))
    np.savez(out / "model_results.npz", x=x.numpy(), y=model(x).numpy())

    # Paddle slices only arrays of over 1 GiB, so this one is sliced here, and Paddle confirms the form.
    flat = np.arange(6, dtype="f4")
    note = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
    sliced = {"w@@.0": flat[:4], "w@@.1": flat[4:], "UnpackBigParamInfor@@": note}
    (out / "sliced.pdparams").write_bytes(pickle.dumps(sliced, 2))
    assert np.array_equal(paddle.load(str(out / "sliced.pdparams"), return_numpy=True)["w"], flat.reshape(2, 3))

    cube = np.arange(24, dtype="i2").reshape(2, 3, 4)
    permuted = cube.transpose(1, 2, 0).copy().transpose(2, 0, 1)
    orders = {"rows": cube, "fortran": np.asfortranarray(cube), "permuted": permuted, "big": cube.astype(">i2")}
    for protocol in (4, 5):
        (out / f"orders_{protocol}.pdparams").write_bytes(pickle.dumps(orders | {"again": cube}, protocol))


def record_gguf(out: Path) -> None:
    import gguf

    def write(name: str, writer: Any) -> None:
        writer.write_header_to_file(out / name)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    kinds, types = gguf.GGMLQuantizationType, gguf.GGUFValueType
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_custom_alignment(64)
    for name in ("int8", "int16", "int32", "int64", "float16", "float32", "float64"):
        writer.add_tensor(name, samples()[name])
    writer.add_tensor("bfloat16", gguf.quantize(samples()["float32"], kinds.BF16), raw_dtype=kinds.BF16)
    for name in INTEGERS:
        limits = np.iinfo(name)
        writer.add_key_value(name, int(limits.min or limits.max), types[name.upper()])
    writer.add_float32("float32", 1e-5)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_array("words", ['a"b', "größe\n"])
    writer.add_array("scores", [0.5, -np.inf])
    writer.add_array("nested", [[1, 2], [3]])
    write("plain.gguf", writer)

    # Random bits reach every field, and scales from them that are not finite are drawn again.
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(None, "llama")
    expected: dict[str, Any] = {}
    for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"):
        elements, size = gguf.GGML_QUANT_SIZES[kinds[name]]
        while name not in expected or not np.isfinite(expected[name]).all():
            blocks = random.integers(256, size=(2, size * (2 if elements == 32 else 1)), dtype="u1")
            expected[name] = gguf.dequantize(blocks, kinds[name])
        writer.add_tensor(name, blocks, raw_dtype=kinds[name])
    write("quantized.gguf", writer)
    np.savez_compressed(out / "dequantized.npz", **expected)

    # Rows of many scales, of zeros, of ties, and with an extreme of each sign.
    values = (random.normal(size=(8, 64)) * 10.0 ** np.arange(-6, 2)[:, None]).astype("f4")
    ties = np.arange(-32, 32, dtype="f4") + 0.5
    ties[[0, 1, 32]] = 127, np.nextafter(np.float32(0.5), np.float32(0)), -127
    values = np.vstack([values, np.zeros(64, "f4"), ties, np.resize(np.arange(8, -8.5, -0.5, dtype="f4"), 64)])
    packed: dict[str, Any] = {name: gguf.quantize(values, kinds[name]) for name in ("Q4_0", "Q8_0")}
    np.savez_compressed(out / "packed.npz", values=values, **packed)

    writer = gguf.GGUFWriter(None, "llama")
    writer.add_tensor("other", np.zeros((1, 18), dtype="u1"), raw_dtype=kinds.IQ4_NL)
    writer.add_tensor("float32", samples()["float32"])
    write("other.gguf", writer)


if __name__ == "__main__":
    recorders = {"torch": record_torch, "paddle": record_paddle, "gguf": record_gguf}
    recorders |= {"objects": record_objects, "split": record_split}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=list(recorders))
    for library in parser.parse_args().libraries:
        (OUT / library).mkdir(exist_ok=True)
        recorders[library](OUT / library)
