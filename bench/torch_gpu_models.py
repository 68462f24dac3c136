"""PyTorch's side of gpu/models.rs. Training keeps f32 weights, under autocast where ours are bf16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HALF = torch.bfloat16
Work = Callable[[], object]
Function = Callable[..., Any]


def randn(*shape: int, dtype: torch.dtype = HALF) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def fast(function: Function, compiles: bool) -> Function:
    return torch.compile(function, dynamic=False) if compiles else function


def graphed(work: Function) -> Function:
    """Replays the work as a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    # The graph uses the tensors that `work` holds.
    return lambda: (graph.replay(), work, result)[2]


def train(model: nn.Module, loss: Function, half: bool = True, as_graph: bool = False) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=as_graph)
    device = torch.get_default_device().type

    def step() -> None:
        with torch.autocast(device, HALF, enabled=half, cache_enabled=not as_graph):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return graphed(step) if as_graph else step


def infer(model: nn.Module, compiles: bool, *inputs: object) -> Work:
    forward = fast(model.to(HALF).eval(), compiles)
    return torch.no_grad()(lambda: forward(*inputs))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(a * width, b * width) for a, b in [(1, 3), (1, 1), (1, 4), (4, 1)])

    def forward(self, x: Tensor, causal: bool) -> Tensor:
        qkv, merge, up, down = self.linears
        q, k, v = qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + merge(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))
        # GPT-2 approximates GELU, and BERT does not.
        return x + down(F.gelu(up(self.norms[1](x)), approximate="tanh" if causal else "none"))


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks, self.norm = nn.ModuleList(Block(width) for _ in range(layers)), nn.LayerNorm(width)

    def forward(self, x: Tensor, causal: bool) -> Tensor:
        for block in self.blocks:
            x = block(x, causal)
        return self.norm(x)


def gpt(compiles: bool, shape: tuple[int, int], width: int, layers: int, vocabulary: int, half: bool = True) -> Work:
    model = Encoder(width, layers)
    model.words = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
    model.places = nn.Parameter(torch.zeros(shape[1], width))
    tokens, following = torch.randint(vocabulary, (2, *shape))

    def loss() -> Tensor:
        x = model(F.embedding(tokens, model.words) + model.places, True)
        return F.cross_entropy(x.flatten(0, 1) @ model.words.T, following.flatten())

    return train(model, fast(loss, compiles), half, as_graph=compiles and width <= 256)


def resnet(compiles: bool, batch: int, trains: bool) -> Work:
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    x, labels = randn(batch, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (batch,))
    if trains:
        return train(model, fast(lambda: F.cross_entropy(model(x), labels), compiles))
    return infer(model, compiles, x)


def llama(compiles: bool, past: int, fresh: int) -> Work:
    shapes = [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192), *[(1, 8, past + fresh, 64)] * 2]
    blocks = [[randn(*shape) * 0.02 for shape in shapes] for _ in range(16)]
    words, output, gain, tokens = randn(128256, 2048), randn(128256, 2048) * 0.02, randn(2048), torch.arange(fresh)
    angles = torch.arange(past, past + fresh)[:, None] * 500000.0 ** -(torch.arange(32) / 32)
    cos, sin = angles.cos().to(HALF), angles.sin().to(HALF)

    def norm(x: Tensor) -> Tensor:
        return F.rms_norm(x, (2048,), gain)

    def block(x: Tensor, *weights: Tensor) -> Tensor:
        qkv, merge, gate_up, down, keys, values = weights
        heads = F.linear(norm(x), qkv).unflatten(-1, (48, 64)).transpose(1, 2)
        a, b = heads[:, :40].chunk(2, -1)
        q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).split([32, 8], 1)
        keys[:, :, past:], values[:, :, past:] = k, heads[:, 40:]
        attended = F.scaled_dot_product_attention(q, keys, values, is_causal=not past, enable_gqa=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), merge)
        gate, up = F.linear(norm(x), gate_up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    layer = fast(block, compiles)

    def step() -> Tensor:
        x = words[tokens][None]
        for weights in blocks:
            x = layer(x, *weights)
        return F.linear(norm(x[:, -1]), output).argmax(-1)

    run = graphed(step) if compiles and past else step
    return lambda: run().item()


# Each takes whether to compile.
MODELS: dict[str, Callable[[bool], Work]] = {
    "model/gpt2_train": lambda compiles: gpt(compiles, (16, 1024), 768, 12, 50304),
    "model/small_gpt_train": lambda compiles: gpt(compiles, (8, 128), 256, 4, 1024),
    "model/f32_gpt_train": lambda compiles: gpt(compiles, (16, 256), 512, 4, 1024, half=False),
    "model/bert_infer": lambda compiles: infer(Encoder(768, 12), compiles, randn(64, 256, 768), False),
    "model/resnet50_train": lambda compiles: resnet(compiles, 128, True),
    "model/resnet50_infer": lambda compiles: resnet(compiles, 64, False),
    "model/resnet50_program": lambda compiles: resnet(compiles, 64, False),
    "model/llama_decode": lambda compiles: llama(compiles, 1024, 1),
    "model/llama_prompt": lambda compiles: llama(compiles, 0, 4096),
}
