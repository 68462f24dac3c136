"""The cases of wide/src/models.rs in PyTorch, and in ONNX Runtime."""

import io
from functools import partial

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor
from wide_inputs import Cases, Work, data, op


def convolutions() -> list[tuple[int, int, int, int]]:
    """The inputs, outputs, kernel and stride of each convolution of ResNet-18, in the order of their use."""
    layers = [(3, 64, 7, 2)]
    for width in (64, 128, 256, 512):
        if width > 64:
            layers += [(width // 2, width, 3, 2), (width, width, 3, 1), (width // 2, width, 1, 2)]
        layers += [(width, width, 3, 1)] * (2 if width > 64 else 4)
    return layers


class ResNet18(torch.nn.Module):
    """With a backward pass, batch norm uses the statistics of the batch."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.layers, self.of_batch = convolutions(), not torch.is_inference_mode_enabled()
        self.norms = [(data(layer[1]) * 0.1, data(layer[1]) * 0.1 + 1) for layer in self.layers]
        self.images, self.last = data(batch, 3, 224, 224), data(512, 1000) * 0.05
        self.weights = [data(outputs, inputs, k, k) / inputs**0.5 / k for inputs, outputs, k, _ in self.layers]

    def layer(self, i: int, x: Tensor) -> Tensor:
        (_, _, kernel, stride), (near_0, near_1) = self.layers[i], self.norms[i]
        statistics = (None, None) if self.of_batch else (near_0, near_1)
        y = F.conv2d(x, self.weights[i], None, stride, kernel // 2)
        return F.batch_norm(y, *statistics, near_1, near_0, self.of_batch)

    def forward(self, images: Tensor) -> Tensor:
        x, i = F.max_pool2d(self.layer(0, images).relu_(), 3, 2, 1), 1
        while i < len(self.layers):
            y, narrows = self.layer(i + 1, self.layer(i, x).relu_()), self.layers[i][3] == 2
            x = y.add_(self.layer(i + 2, x) if narrows else x).relu_()
            i += 2 + narrows
        return x.mean((2, 3)) @ self.last


def eager(batch: int) -> Work:
    model = ResNet18(batch)
    return op(lambda *_: model(model.images), *model.weights)


def exported(batch: int) -> Work:
    model, file, options = ResNet18(batch), io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(model, (model.images,), file, input_names=["images"], dynamo=False)
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return op(lambda: torch.from_numpy(session.run(None, {"images": model.images.numpy()})[0]))


def models() -> Cases:
    yield "resnet18_fwd", partial(eager, 1)
    yield "resnet18_batch8_fwd", partial(eager, 8)
    yield "resnet18_batch8_fwdbwd", partial(eager, 8)
    yield "resnet18_vs_onnxruntime", partial(exported, 1)
    yield "resnet18_batch8_vs_onnxruntime", partial(exported, 8)
