"""Record PyTorch's results for the layers, losses, optimizers and schedules that tests/training replays."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup, get_wsd_schedule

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


class Fitted(nn.Module):
    """A small regression, with a tall matrix, a wide one, a vector, a scalar and a tensor of three axes."""

    def __init__(self, start: Tensors) -> None:
        super().__init__()
        self.start = start
        for name in ["tall", "wide", "bias", "gain", "cube"]:
            self.register_parameter(name, nn.Parameter(start[name].clone()))

    def loss(self) -> Tensor:
        """The squared error, and a term that keeps it from reaching zero."""
        tall, wide, bias, gain, cube = self.parameters()
        y = (self.start["x"] @ tall.T + bias).tanh() @ wide.T * gain
        return (y - self.start["y"]).square().mean() + (cube - 0.5).cosh().mean() + 0.01 * tall.square().sum()


def long_runs() -> Tensors:
    """The parameters after 100 steps of each optimizer, and of what goes with optimizers."""
    shapes = {"x": [16, 4], "y": [16, 3], "tall": [6, 4], "wide": [3, 6], "bias": [6], "gain": [], "cube": [2, 3, 2]}
    start = {name: torch.randn(shape).bfloat16().double() for name, shape in shapes.items()}
    out = {f"start.{name}": value for name, value in start.items()}

    def matrices(net: Fitted) -> list[Tensor]:
        return [p for p in net.parameters() if p.ndim == 2]

    def groups(net: Fitted) -> list[dict[str, object]]:
        others = [p for p in net.parameters() if p.ndim == 1]
        return [{"params": matrices(net)}, {"params": others, "lr": 0.04, "weight_decay": 0.0}]

    cases: dict[str, Callable[[Fitted], optim.Optimizer]] = {
        "sgd": lambda n: optim.SGD(n.parameters(), 0.05, weight_decay=0.01),
        "nesterov": lambda n: optim.SGD(n.parameters(), 0.02, momentum=0.9, nesterov=True),
        "adam": lambda n: optim.Adam(n.parameters(), 0.01, weight_decay=0.01),
        "adamw": lambda n: optim.AdamW(n.parameters(), 0.01),
        "groups": lambda n: optim.AdamW(groups(n), 0.01, weight_decay=0.1),
        "rmsprop": lambda n: optim.RMSprop(n.parameters(), 0.002),
        "rmsprop_set": lambda n: optim.RMSprop(n.parameters(), 0.002, momentum=0.5, centered=True),
        "adafactor": lambda n: optim.Adafactor(n.parameters(), 0.01),
        "adafactor_set": lambda n: optim.Adafactor(n.parameters(), 0.11, -0.5, (0.1, 0.8), 1.2, 0.05),
        "muon": lambda n: optim.Muon(matrices(n), 0.005),
        "muon_set": lambda n: optim.Muon(
            matrices(n), 0.005, 0.0, 0.8, False, (2, -1.5, 0.5), 1e-3, 7, "match_rms_adamw"
        ),
        "lbfgs": lambda n: optim.LBFGS(n.parameters(), 1, 1, 25, history_size=30, line_search_fn="strong_wolfe"),
        "lbfgs_plain": lambda n: optim.LBFGS(n.parameters(), 0.05, 1, history_size=4),
        "lbfgs_default": lambda n: optim.LBFGS(n.parameters(), line_search_fn="strong_wolfe"),
        "one_cycle": lambda n: optim.AdamW(n.parameters(), 0.01),
        "scaled": lambda n: optim.AdamW(n.parameters(), 0.01),
    }
    for name, make in cases.items():
        net = Fitted(start)
        optimizer = make(net)
        cycle = optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 100) if name == "one_cycle" else None
        scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled=name == "scaled")
        averages = {"ema": AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9)), "swa": AveragedModel(net)}

        def closure(net: Fitted = net) -> float:
            net.zero_grad()
            loss = net.loss()
            loss.backward()
            return loss.item()

        for step in range(2 if name == "lbfgs_default" else 100):
            if name == "scaled":
                net.zero_grad()
                scaler.scale(net.loss() * (torch.inf if step % 7 < 2 else 1)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                out["scale"] = torch.tensor(scaler.get_scale())
            else:
                optimizer.step(closure)
            if cycle and step < 99:
                cycle.step()
            for average in averages.values():
                average.update_parameters(net)
        nets = {name: net} | {kind: average.module for kind, average in averages.items() if name == "adamw"}
        out |= {f"{kind}.{key}": value for kind, net in nets.items() for key, value in net.named_parameters()}
    return out


def schedules() -> Tensors:
    """The rates of steps 0 to 20."""
    cases: dict[str, Callable[[optim.Optimizer], optim.lr_scheduler.LRScheduler]] = {
        "cosine": lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 20, eta_min=0.01),
        "warm_cosine": lambda o: get_cosine_schedule_with_warmup(o, 4, 20),
        "warm_linear": lambda o: get_linear_schedule_with_warmup(o, 4, 15),
        "step": lambda o: optim.lr_scheduler.StepLR(o, 6, 0.5),
        "one_cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 0.3, 21),
        "one_cycle_set": lambda o: optim.lr_scheduler.OneCycleLR(
            o, 0.3, 21, pct_start=0.5, div_factor=4, final_div_factor=10
        ),
        "stable": lambda o: get_wsd_schedule(o, 3, 8, num_stable_steps=6, min_lr_ratio=0.1),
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
    for record in [losses, layers, optimizers, long_runs, schedules]:
        torch.manual_seed(0)
        real = {key: torch.view_as_real(value) if value.is_complex() else value for key, value in record().items()}
        tensors = {key: value.detach().contiguous().clone() for key, value in real.items()}
        save_file(tensors, folder / f"{record.__name__}.safetensors")


if __name__ == "__main__":
    main()
