"""Record tests/fixtures/onnx: small models from other tools, with what ONNX Runtime makes of them.

    python scripts/record_onnx.py

It needs torch, onnxscript, onnx and onnxruntime. NAME.safetensors holds `RUN/in/NAME` and `RUN/out/NAME`, and for
PyTorch's exports also `grad/NAME`: PyTorch's gradient of the sum of the squares of the first run's first output.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from onnxruntime import quantization
from record_onnx_graphs import Arrays, Case, floats, graphs
from safetensors.numpy import save_file
from torch import Tensor, nn

FOLDER = Path(__file__).parent.parent / "tests/fixtures/onnx"


class Vision(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.GroupNorm(2, 4), nn.Hardswish())
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), nn.Upsample(scale_factor=1.5, mode="bilinear"))
        self.head = nn.Linear(3, 5)
        for statistic in [self.stem[1].running_mean, self.stem[1].running_var]:
            statistic.uniform_(0.5, 1.5)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = self.up(x + self.block(x))
        return self.head(nn.functional.pad(x, (1, 2, 1, 0), "reflect").square().mean((2, 3)))


class Decoder(nn.Module):
    """One layer with a cache, whose keys and values are stacked."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm, self.qkv, self.out = (
            nn.Embedding(11, 8),
            nn.LayerNorm(8),
            nn.Linear(8, 24),
            nn.Linear(8, 11),
        )

    def forward(self, ids: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embed(ids)
        query, key, value = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        cache = torch.cat([past, torch.stack([key, value])], 3)
        keys = torch.arange(cache.shape[3])
        seen = keys <= keys[past.shape[3] :, None]
        mixed = nn.functional.scaled_dot_product_attention(query, cache[0], cache[1], seen)
        return self.out(nn.functional.gelu(x + mixed.transpose(1, 2).flatten(2))), cache


class Speech(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, bidirectional=True), nn.GRU(8, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(self.lstm(x)[0])[0].cumsum(0)


def exported(module: nn.Module, runs: list[Arrays], free: Any, **options: Any) -> onnx.ModelProto:
    example = tuple(torch.from_numpy(array) for array in runs[0].values())
    if options["dynamo"]:
        options["dynamic_shapes"] = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free]
    else:
        options["dynamic_axes"] = {
            name: {a: f"{name}_{a}" for a in axes} for name, axes in zip(runs[0], free, strict=True)
        }
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, example, f"{folder}/m.onnx", input_names=list(runs[0]), verbose=False, **options)
        model = onnx.load(f"{folder}/m.onnx")
    # These hold paths of the machine.
    for owner in [model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer]:
        owner.ClearField("metadata_props")
        owner.ClearField("doc_string")
    return model


def quantized(model: onnx.ModelProto, runs: list[Arrays], form: Any) -> onnx.ModelProto:
    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.left = iter(runs)

        def get_next(self) -> Any:
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = f"{folder}/a.onnx", f"{folder}/b.onnx"
        onnx.save(model, source)
        if form is None:
            quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
        else:
            types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
            quantization.quantize_static(source, target, Samples(), form, per_channel=True, **types)
        return onnx.load(target)


def exports() -> Iterator[tuple[Case, Arrays]]:
    torch.manual_seed(0)
    images = [{"x": floats(2, 3, 8, 6)}, {"x": floats(3, 3, 7, 9)}]
    steps: list[Arrays] = [
        {"ids": np.arange(2 * n).reshape(2, n), "past": floats(2, 2, 2, m, 4)} for n, m in [(3, 2), (1, 5), (4, 0)]
    ]
    sounds = [{"x": floats(5, 1, 3)}, {"x": floats(2, 1, 3)}]
    kinds: list[tuple[str, Any, list[Arrays], list[list[int]]]] = [
        ("vision", Vision(), images, [[0, 2, 3]]),
        ("decoder", Decoder(), steps, [[1], [3]]),
        ("speech", Speech(), sounds, [[0]]),
    ]
    for name, module, runs, free in kinds:
        output = module.eval()(*map(torch.from_numpy, runs[0].values()))
        (output[0] if isinstance(output, tuple) else output).square().sum().backward()
        gradients = {f"grad/{key}": parameter.grad.numpy() for key, parameter in module.named_parameters()}
        plain = exported(module, runs, free, dynamo=False, opset_version=14, do_constant_folding=False)
        yield (f"{name}_torchscript", plain, runs), gradients
        if name != "speech":
            yield (f"{name}_dynamo", exported(module, runs, free, dynamo=True, opset_version=23), runs), {}
        folded = exported(module, runs, free, dynamo=False, opset_version=17)
        yield (f"{name}_dynamic_bytes", quantized(folded, runs, None), runs), {}
        if name == "vision":
            yield ("vision_qoperator_bytes", quantized(folded, runs, quantization.QuantFormat.QOperator), runs), {}
            yield ("vision_qdq_bytes", quantized(folded, runs, quantization.QuantFormat.QDQ), runs), {}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for (name, model, runs), tensors in [*exports(), *((case, {}) for case in graphs())]:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for at, inputs in enumerate(runs):
            outputs = zip(session.get_outputs(), session.run(None, inputs), strict=True)
            tensors |= {f"{at}/in/{key}": array for key, array in inputs.items()}
            tensors |= {f"{at}/out/{port.name}": array for port, array in outputs}
        onnx.save(model, FOLDER / f"{name}.onnx")
        save_file({key: np.array(array, order="C") for key, array in tensors.items()}, FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
