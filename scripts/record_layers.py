"""Records PyTorch's outputs and gradients for tests/layers. Usage: python scripts/record_layers.py

A case's keys are `NAME/state/KEY`, `NAME/input/I`, `NAME/seed/I` (the gradient given to output I), and the
expected `NAME/output/I`, `NAME/grad/KEY_OR_I` and `NAME/after/KEY` (buffers). Everything is computed in float64
from values that both half types hold exactly, so one recording serves all four dtypes.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "layers"
Forward = Callable[..., Any]


def coarse(shape: Sequence[int], step: int = 64) -> Tensor:
    return torch.randint(-127, 128, tuple(shape)).double() / step


def padded(lengths: list[int], steps: int) -> Tensor:
    return torch.arange(steps) >= torch.tensor(lengths)[:, None]


def later(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).triu(1)


class Recording:
    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.path = FOLDER / f"{name}.safetensors"
        self.tensors: dict[str, Tensor] = {}

    def put(self, key: str, tensor: Tensor, exact: bool = False) -> None:
        small = exact and tensor.is_floating_point()
        self.tensors[key] = tensor.detach().to(torch.bfloat16 if small else tensor.dtype).contiguous().clone()

    def randomise(self, name: str, module: nn.Module) -> None:
        for key, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                values = coarse(tensor.shape, 256 if tensor.dim() > 1 else 128)
                tensor.copy_(values.abs().clamp_min(0.25) if key == "running_var" else values)
            self.put(f"{name}/state/{key}", tensor, exact=True)

    def case(self, name: str, module: nn.Module, shapes: list[list[int]], forward: Forward | None = None) -> None:
        self.randomise(name, module)
        inputs = [coarse(shape).requires_grad_() for shape in shapes]
        result = forward(module, *inputs) if forward else module(*inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        seeds = [coarse(output.shape) for output in outputs]
        torch.autograd.backward(outputs, seeds)
        for i, (output, seed) in enumerate(zip(outputs, seeds, strict=True)):
            self.put(f"{name}/output/{i}", output)
            self.put(f"{name}/seed/{i}", seed, exact=True)
        for i, tensor in enumerate(inputs):
            self.put(f"{name}/input/{i}", tensor, exact=True)
        leaves: list[tuple[object, Tensor]] = [*enumerate(inputs), *module.named_parameters()]
        for key, leaf in leaves:
            assert leaf.grad is not None
            self.put(f"{name}/grad/{key}", leaf.grad)
        for key, buffer in module.named_buffers():
            self.put(f"{name}/after/{key}", buffer)

    def save(self) -> None:
        save_file(self.tensors, self.path)


def norms() -> None:
    file = Recording("norm")
    file.case("layer", nn.LayerNorm(37), [[2, 3, 37]])
    file.case("layer_two_axes", nn.LayerNorm([3, 4], eps=0.1, bias=False), [[2, 3, 4]])
    file.case("layer_plain", nn.LayerNorm(5, elementwise_affine=False), [[5]])
    file.case("rms", nn.RMSNorm(19), [[3, 19]])
    file.case("rms_two_axes", nn.RMSNorm([2, 3], eps=0.5, elementwise_affine=False), [[2, 2, 3]])
    file.case("batch_rows", nn.BatchNorm1d(4), [[6, 4]])
    file.case("batch_images", nn.BatchNorm2d(3, eps=0.01, momentum=0.3), [[2, 3, 4, 5]])
    file.case("batch_eval", nn.BatchNorm2d(3).eval(), [[2, 3, 2, 2]])
    file.case("batch_average", nn.BatchNorm1d(2, momentum=None), [[2, 2, 9], [3, 2, 3]], lambda m, a, b: (m(a), m(b)))
    file.case("batch_plain", nn.BatchNorm1d(2, affine=False, track_running_stats=False).eval(), [[2, 2, 9]])
    file.save()


def images() -> None:
    file = Recording("images")
    file.case("conv", nn.Conv2d(2, 3, 3, padding=1), [[2, 2, 4, 19]])
    file.case("conv_all", nn.Conv2d(4, 6, (2, 3), (2, 3), (1, 2), (3, 2), groups=2), [[2, 4, 6, 7]])
    file.case("conv_depthwise", nn.Conv2d(3, 3, 3, groups=3, bias=False), [[3, 5, 4]])
    file.case("conv_pointwise", nn.Conv2d(4, 2, 1, groups=2), [[2, 4, 2, 3]])
    file.case("conv_wide_padding", nn.Conv2d(1, 2, 2, stride=2, padding=3), [[1, 1, 2, 3]])
    file.case("conv1d", nn.Conv1d(4, 2, 3, stride=2, padding=2, dilation=2, groups=2), [[2, 4, 9]])
    file.case("conv1d_single", nn.Conv1d(2, 3, 2), [[2, 5]])
    file.case("max", nn.MaxPool2d(2), [[2, 2, 5, 13]])
    file.case("max_small", nn.MaxPool2d(2), [[2, 4, 4]])
    file.case("max_all", nn.MaxPool2d((3, 2), (2, 1), 1, (1, 2), ceil_mode=True), [[1, 2, 6, 5]])
    file.case("max_ties", nn.MaxPool2d(2), [[1, 2, 4, 10]], lambda m, x: m(x - x.detach() + x.detach().sign()))
    file.case("max1d", nn.MaxPool1d(2, 2, 1, ceil_mode=True), [[2, 2, 5]])
    file.case("mean", nn.AvgPool2d(2), [[2, 2, 5, 4]])
    file.case("mean_padded", nn.AvgPool2d(3, 2, 1, ceil_mode=True), [[1, 2, 6, 5]])
    file.case("mean_inside", nn.AvgPool2d((3, 2), 2, 1, True, count_include_pad=False), [[2, 6, 5]])
    file.case("mean1d", nn.AvgPool1d(3, 2, ceil_mode=True), [[2, 2, 6]])
    file.save()


def recur(lengths: list[int] | None = None) -> Forward:
    def forward(module: nn.Module, x: Tensor, *state: Tensor) -> list[Tensor]:
        initial = state[0] if len(state) == 1 else state or None
        if lengths is None:
            output, final = module(x, initial)
        else:
            output, final = module(pack_padded_sequence(x, torch.tensor(lengths), True, False), initial)
            output, _ = pad_packed_sequence(output, True, total_length=x.shape[1])
        return [output, *(final if isinstance(final, tuple) else [final])]

    return forward


def recurrent() -> None:
    file = Recording("recurrent")
    deep: dict[str, Any] = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    file.case("lstm", nn.LSTM(3, 17, batch_first=True), [[2, 5, 3]], recur())
    file.case("lstm_deep", nn.LSTM(3, 4, **deep), [[3, 6, 3], [4, 3, 4], [4, 3, 4]], recur([2, 5, 3]))
    file.case("lstm_single", nn.LSTM(2, 3, bias=False, **deep), [[3, 2], [4, 3], [4, 3]], recur())
    file.case("lstm_cell_only", nn.LSTM(2, 3, batch_first=True), [[2, 3, 2]], lambda m, x: m(x)[1][1])
    file.case("gru", nn.GRU(3, 5, bias=False, batch_first=True), [[2, 4, 3]], recur())
    file.case("gru_deep", nn.GRU(3, 4, **deep), [[3, 5, 3], [4, 3, 4]], recur([5, 1, 3]))
    file.save()


def attention() -> None:
    file, none, attend = Recording("attention"), nn.Identity(), F.scaled_dot_product_attention
    shapes = [[2, 2, 3, 4], [2, 2, 5, 4], [2, 2, 5, 3]]
    seen = ~(padded([2, 0], 5)[:, None, None] | later(3, 5))
    file.case("plain", none, [[3, 5], [19, 5], [19, 2]], lambda _, *x: attend(*x))
    file.case("causal", none, shapes, lambda _, *x: attend(*x, is_causal=True, scale=0.3))
    file.case("blind", none, shapes, lambda _, *x: attend(*x, attn_mask=seen))
    file.case("biased", none, [*shapes, [2, 3, 5]], lambda _, *x: attend(*x))
    file.case("shared_keys", none, [[2, 3, 2, 4], [2, 1, 3, 4], [2, 1, 3, 4]], lambda _, *x: attend(*x))

    masks: dict[str, Any] = {"key_padding_mask": padded([4, 2], 4), "attn_mask": later(4, 4)}
    whole = nn.MultiheadAttention(6, 2, batch_first=True)
    file.case("self", whole, [[2, 4, 6]], lambda m, x: m(x, x, x, **masks)[0])
    file.case("cross", nn.MultiheadAttention(6, 3, bias=False), [[2, 6], [3, 6]], lambda m, x, y: m(x, y, y)[0])
    apart = nn.MultiheadAttention(4, 2, kdim=3, vdim=5, batch_first=True)
    file.case("widths", apart, [[2, 2, 4], [2, 3, 3], [2, 3, 5]], lambda m, *x: m(*x)[0])

    layer = nn.TransformerEncoderLayer(8, 2, 6, 0.0, "gelu", 1e-3, batch_first=True, norm_first=True, bias=False)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8, 1e-3, bias=False), enable_nested_tensor=False)
    file.case("encoder", encoder, [[2, 4, 8]], lambda m, x: m(x, later(4, 4), padded([4, 2], 4)))
    for name, first in [("post_norm", False), ("pre_norm", True)]:
        model = nn.Transformer(8, 2, 1, 2, 6, 0.0, batch_first=True, norm_first=first)
        file.case(name, model, [[2, 3, 8], [2, 4, 8]], lambda m, x, y: translate(m, x, y, padded([2, 3], 3)))
    file.save()


def translate(model: nn.Module, source: Tensor, target: Tensor, source_padding: Tensor) -> Tensor:
    steps = target.shape[1]
    output: Tensor = model(
        source,
        target,
        tgt_mask=later(steps, steps),
        src_key_padding_mask=source_padding,
        memory_key_padding_mask=source_padding,
        tgt_key_padding_mask=padded([steps, steps - 1], steps),
    )
    return output


def training() -> None:
    """Ten Adam steps of a translator, with label smoothing and the Noam schedule. Token 0 is padding."""
    file = Recording("training")
    body = nn.Transformer(8, 2, 2, 2, 16, 0.0, batch_first=True)
    model = nn.ModuleDict({"embedding": nn.Embedding(11, 8), "body": body, "head": nn.Linear(8, 11)})
    file.randomise("model", model)
    sources = torch.randint(1, 11, (10, 2, 5)).masked_fill(padded([3, 5], 5), 0)
    targets = torch.randint(1, 11, (10, 2, 5)).masked_fill(padded([5, 3], 5), 0)
    optimizer, losses = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9), []
    for step, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        optimizer.param_groups[0]["lr"] = 0.2 * 8**-0.5 * min(step**-0.5, step * 4**-1.5)
        optimizer.zero_grad()
        output = translate(body, model["embedding"](source), model["embedding"](target[:, :-1]), source == 0)
        logits = model["head"](output).flatten(0, 1)
        loss = F.cross_entropy(logits, target[:, 1:].flatten(), ignore_index=0, label_smoothing=0.1)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss)
    for key, tensor in {"sources": sources, "targets": targets, "losses": torch.stack(losses)}.items():
        file.put(key, tensor)
    file.save()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for record in [norms, images, recurrent, attention, training]:
        record()
