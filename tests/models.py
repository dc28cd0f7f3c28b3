"""Small models and a training step, for tests of what gets compiled."""

import numpy as np

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import nn, optim


def normal(*shape, seed=0):
    return hl.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def labels(*shape, classes=10):
    return hl.asarray(np.random.default_rng(0).integers(0, classes, shape))


def trainer(model, optimizer=None):
    """The model's `forward` gives the loss."""
    optimizer = optimizer or optim.AdamW(model.parameters())

    def step(*batch):
        loss = model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


class Classifier(nn.Module):
    def __init__(self, width=24):
        self.layers = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x), y)


class Recurrent(nn.Module):
    def __init__(self, inputs, width):
        self.input, self.hidden = nn.Linear(inputs, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, sequence):
        hidden = cell = hl.zeros((sequence.shape[1], self.hidden.in_features))
        for x in sequence:
            admit, keep, candidate, emit = hl.split(self.input(x) + self.hidden(hidden), 4, axis=1)
            cell = hl.sigmoid(keep) * cell + hl.sigmoid(admit) * hl.tanh(candidate)
            hidden = hl.sigmoid(emit) * hl.tanh(cell)
        return (hidden * hidden).mean()


class Transformer(nn.Module):
    def __init__(self, width=32, heads=4):
        self.heads, self.tokens, self.positions = heads, nn.Embedding(10, width), nn.Embedding(64, width)
        self.norm, self.qkv, self.head = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, 10)

    def forward(self, text):
        batch, length = text.shape
        x = self.tokens(text) + self.positions(hl.arange(length))
        qkv = hl.permute_dims(self.qkv(self.norm(x)).reshape(batch, length, 3, self.heads, -1), (2, 0, 3, 1, 4))
        x = x + hl.swapaxes(F.scaled_dot_product_attention(*qkv, is_causal=True), 1, 2).reshape(x.shape)
        return F.cross_entropy(self.head(F.gelu(x)).reshape(-1, 10), text.reshape(-1))


class Solver(nn.Module):
    """Reads a value in each of a changing number of turns."""

    def __init__(self):
        self.field = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x, turns):
        for _ in range(turns):
            slope = self.field(x)
            x = x + slope * (0.1 / (1 + (slope * slope).mean().item()))
        return (x * x).mean()


class Recursive(nn.Module):
    def __init__(self):
        self.merge = nn.Linear(16, 8)

    def encode(self, leaves, random):
        if len(leaves) == 1:
            return leaves[0]
        cut = random.randrange(1, len(leaves))
        return hl.tanh(self.merge(hl.concat([self.encode(leaves[:cut], random), self.encode(leaves[cut:], random)])))

    def forward(self, leaves, random):
        return self.encode(list(leaves), random).sum()
