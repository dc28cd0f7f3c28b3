"""The models in PyTorch eager, with its fused functions. Each `forward` returns the loss."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from benchmarks.contenders import Step
from benchmarks.problems import CLASSES, HEADS, VISCOSITY, VOCABULARY, Batch, Sizes, Tree, Weights, euler_step_size


class MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(sizes.inputs, sizes.width),
            nn.ReLU(),
            nn.Linear(sizes.width, sizes.width),
            nn.ReLU(),
            nn.Linear(sizes.width, CLASSES),
        )

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(x), labels)


class LSTM(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.width = sizes.width
        self.input = nn.Linear(sizes.inputs, 4 * sizes.width)
        self.hidden = nn.Linear(sizes.width, 4 * sizes.width)
        self.head = nn.Linear(sizes.width, CLASSES)

    def unroll(self, x: Tensor) -> Tensor:
        hidden = cell = torch.zeros((x.shape[1], self.width), device=x.device)
        for time in range(x.shape[0]):
            gates = self.input(x[time]) + self.hidden(hidden)
            admit, keep, candidate, emit = gates.chunk(4, dim=1)
            cell = torch.sigmoid(keep) * cell + torch.sigmoid(admit) * torch.tanh(candidate)
            hidden = torch.sigmoid(emit) * torch.tanh(cell)
        return hidden

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.unroll(x)), labels)


class PINN(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index in range(sizes.depth):
            layers += [nn.Linear(sizes.width if index else 2, sizes.width), nn.Tanh()]
        self.layers = nn.Sequential(*layers, nn.Linear(sizes.width, 1))

    def forward(self, x: Tensor, t: Tensor, source: Tensor) -> Tensor:
        x.requires_grad_()
        t.requires_grad_()
        u = self.layers(torch.cat([x, t], dim=1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return F.mse_loss(u_t + u * u_x - VISCOSITY * u_xx, source)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.feed_norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape((batch, length, 3, HEADS, width // HEADS))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).reshape((batch, length, width)))
        return x + self.feed(self.feed_norm(x))


class GPT(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, sizes.width)
        self.positions = nn.Embedding(sizes.length, sizes.width)
        self.blocks = nn.Sequential(*[Block(sizes.width) for _ in range(sizes.depth)])
        self.norm = nn.LayerNorm(sizes.width)
        self.head = nn.Linear(sizes.width, VOCABULARY)

    def forward(self, text: Tensor, following: Tensor) -> Tensor:
        x = self.tokens(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.reshape((-1, VOCABULARY)), following.reshape((-1,)))


class CNN(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, sizes.width), (sizes.width, 2 * sizes.width)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(2 * sizes.width * (sizes.length // 4) ** 2, CLASSES)
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(images), labels)


class Mixture(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.zeros(sizes.width))
        self.log_scales = nn.Parameter(torch.zeros(sizes.width))
        self.logits = nn.Parameter(torch.zeros(sizes.width))

    def forward(self, points: Tensor) -> Tensor:
        z = (points[:, None] - self.means) * torch.exp(-self.log_scales)
        offsets = F.log_softmax(self.logits, dim=0) - self.log_scales - 0.5 * math.log(2 * math.pi)
        return -torch.logsumexp(offsets - 0.5 * z * z, dim=1).mean()


class Branchy(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(sizes.width, sizes.width), nn.Tanh(), nn.Linear(sizes.width, sizes.width))

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        time_left = 1.0
        while time_left > 1e-9:
            slope = self.field(x)
            size = euler_step_size((slope * slope).mean().item(), time_left)
            x = x + size * slope
            time_left -= size
        return F.mse_loss(x, target)


class Recursive(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.merge = nn.Linear(2 * sizes.width, sizes.width)

    def encode(self, tree: Tree, leaves: Tensor) -> Tensor:
        if isinstance(tree, int):
            return leaves[tree : tree + 1]
        return torch.tanh(self.merge(torch.cat([self.encode(child, leaves) for child in tree], dim=1)))

    def forward(self, tree: Tree, leaves: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(self.encode(tree, leaves), target)


MODELS = {
    "mlp": MLP,
    "lstm": LSTM,
    "pinn": PINN,
    "gpt": GPT,
    "cnn": CNN,
    "mixture": Mixture,
    "branchy": Branchy,
    "tree": Recursive,
}


def make_step(name: str, sizes: Sizes, weights: Weights, device: str) -> Step:
    return train(MODELS[name](sizes), weights, device)


def train(model: nn.Module, weights: Weights, device: str) -> Step:
    if device != "cpu":
        # cuDNN would otherwise round a convolution's operands to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    model.to(device)
    optimizer = optim.AdamW(model.parameters(), fused=True)

    def step(batch: Batch) -> float:
        loss = model(*[torch.from_numpy(item).to(device) if isinstance(item, np.ndarray) else item for item in batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
