"""Record PyTorch's results for the layers, losses, optimizers and schedules that tests/training replays."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim
from torch.nn import functional
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

Tensors = dict[str, Tensor]


def derivatives(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensors:
    """The value, the gradient under a random upstream one, and the gradient of that gradient's squared norm."""
    x = x.clone().requires_grad_()
    value = function(x)
    upstream = torch.randn_like(value)
    (first,) = torch.autograd.grad(value, x, upstream, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    return {f"{name}.value": value, f"{name}.upstream": upstream, f"{name}.first": first, f"{name}.second": second}


def losses() -> Tensors:
    """Each loss under its settings, on logits of shape [3, 5, 4]."""
    x, target, weight = 3 * torch.randn(3, 5, 4), torch.rand(3, 5, 4), torch.rand(5) + 0.5
    labels, tokens = torch.randint(5, (3, 4)), torch.randint(4, (3, 5))
    padded = labels.masked_fill(labels == 1, -100)
    x[0, 0, 0] = 0
    ce, bce = functional.cross_entropy, functional.binary_cross_entropy_with_logits
    cases: dict[str, Callable[[Tensor], Tensor]] = {
        "ce": lambda x: ce(x, labels),
        "ce_rows": lambda x: ce(x[:, :, 1], labels[:, 1]),
        "ce_one": lambda x: ce(x[0, :, 1], labels[0, 1]),
        "ce_padded": lambda x: ce(x, padded),
        "ce_smooth": lambda x: ce(x, labels, ignore_index=2, label_smoothing=0.2),
        "ce_last": lambda x: ce(x.transpose(1, 2), tokens, ignore_index=0, label_smoothing=0.1, reduction="none"),
        "ce_sum": lambda x: ce(x, padded, reduction="sum"),
        "ce_weighted": lambda x: ce(x, padded, weight, label_smoothing=0.1),
        "mse": lambda x: functional.mse_loss(x, target),
        "mse_sum": lambda x: functional.mse_loss(target, x, reduction="sum"),
        "bce": lambda x: bce(x, target),
        "bce_target": lambda x: bce(x, x.sigmoid().square()),
        "bce_weighted": lambda x: bce(x, target, pos_weight=weight[:4], reduction="none"),
    }
    out = {"x": x, "target": target, "weight": weight, "labels": labels, "tokens": tokens, "padded": padded}
    for name, function in cases.items():
        out |= derivatives(name, function, x)
    return out


def layers() -> Tensors:
    """A padded embedding under two linear layers: its state, its output and its gradients."""
    net = nn.Sequential(nn.Embedding(6, 3, padding_idx=2), nn.Linear(3, 4), nn.Linear(4, 2, bias=False))
    ids, upstream = torch.tensor([[0, 2, 5], [5, 2, 1]]), torch.randn(2, 3, 2)
    output = net(ids)
    output.backward(upstream)
    state = {f"state.{key}": value for key, value in net.state_dict().items()}
    gradients = {f"grad.{key}": value.grad for key, value in net.named_parameters() if value.grad is not None}
    return {"ids": ids, "upstream": upstream, "output": output} | state | gradients


def optimizers() -> Tensors:
    """Six steps on given gradients, of a real and a complex parameter. The real one has none in step 2."""
    starts = [torch.randn(5, 7), torch.randn(3, dtype=torch.complex128)]
    gradients = [torch.randn(6, *start.shape, dtype=start.dtype) for start in starts]
    cases: dict[str, Callable[[Iterable[Tensor]], optim.Optimizer]] = {
        "sgd": lambda p: optim.SGD(p, 0.1),
        "sgd_decay": lambda p: optim.SGD(p, 0.1, weight_decay=0.2),
        "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.2),
        "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.8, weight_decay=0.2, nesterov=True),
        "adam": lambda p: optim.Adam(p, 0.1),
        "adam_set": lambda p: optim.Adam(p, 0.1, betas=(0.0, 0.9), eps=0.01, weight_decay=0.2),
        "adamw": lambda p: optim.AdamW(p, 0.1),
        "adamw_set": lambda p: optim.AdamW(p, 0.1, betas=(0.7, 0.0), eps=0.01, weight_decay=0.2),
    }
    kinds = ["real", "complex"]
    out = {f"start.{kind}": start for kind, start in zip(kinds, starts, strict=True)}
    out |= {f"gradients.{kind}": gradient for kind, gradient in zip(kinds, gradients, strict=True)}
    for name, make in cases.items():
        parameters = [start.clone().requires_grad_() for start in starts]
        optimizer = make(parameters)
        for step in range(6):
            parameters[0].grad = None if step == 2 else gradients[0][step].clone()
            parameters[1].grad = gradients[1][step].clone()
            optimizer.step()
        out |= {f"{name}.{kind}": parameter for kind, parameter in zip(kinds, parameters, strict=True)}

    parameters = [start.clone().requires_grad_() for start in starts]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient[0].clone()
    out["norm"] = nn.utils.clip_grad_norm_(parameters, 1.5)
    return out | {f"clipped.{kind}": p.grad for kind, p in zip(kinds, parameters, strict=True) if p.grad is not None}


def schedules() -> Tensors:
    """The rates of steps 0 to 20."""
    cases: dict[str, Callable[[optim.Optimizer], optim.lr_scheduler.LRScheduler]] = {
        "cosine": lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 20, eta_min=0.01),
        "warm_cosine": lambda o: get_cosine_schedule_with_warmup(o, 4, 20),
        "warm_linear": lambda o: get_linear_schedule_with_warmup(o, 4, 15),
        "noam": lambda o: optim.lr_scheduler.LambdaLR(o, lambda n: 64**-0.5 * min((n + 1) ** -0.5, (n + 1) * 5**-1.5)),
    }
    out = {}
    for name, make in cases.items():
        optimizer = optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
        scheduler, rates = make(optimizer), []
        for _ in range(21):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        out[name] = torch.tensor(rates)
    return out


def main() -> None:
    """Write one file per topic. A complex tensor is stored with a last axis of its two parts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "tests/fixtures/training")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_default_dtype(torch.float64)
    for record in [losses, layers, optimizers, schedules]:
        torch.manual_seed(0)
        real = {key: torch.view_as_real(value) if value.is_complex() else value for key, value in record().items()}
        tensors = {key: value.detach().contiguous().clone() for key, value in real.items()}
        save_file(tensors, folder / f"{record.__name__}.safetensors")


if __name__ == "__main__":
    main()
