"""Small models and a few steps of training, for the tests that compare one way of running with another."""

import numpy as np

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import nn, optim

TOKENS, LENGTH, WIDTH, HEADS = 13, 9, 24, 2


def perceptron():
    layers = nn.Linear(LENGTH * WIDTH, 37), nn.GELU(), nn.Dropout(0.1), nn.Linear(37, TOKENS)
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), nn.Flatten(), *layers)


class Attention(nn.Module):
    def __init__(self):
        self.embedding, self.norm = nn.Embedding(TOKENS, WIDTH), nn.LayerNorm(WIDTH)
        self.projection, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        x = self.embedding(tokens)
        parts = hl.split(self.projection(self.norm(x)), 3, axis=-1)
        query, key, value = (hl.swapaxes(part.reshape(len(x), LENGTH, HEADS, -1), 1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.head((x + hl.swapaxes(attended, 1, 2).reshape(x.shape)).mean(1))


MODELS = {"perceptron": perceptron, "attention": Attention}


def train(name, batch, steps=3):
    """The parameters after training."""
    hl.random.seed(0)
    generator, model = np.random.default_rng(0), MODELS[name]()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        tokens = hl.asarray(generator.integers(0, TOKENS, (batch, LENGTH)))
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), tokens[:, 0]).backward()
        optimizer.step()
    return list(model.parameters())
