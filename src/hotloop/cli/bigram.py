"""The demo's baseline: a model that predicts each byte from the one before it."""

import numpy as np

from hotloop.cli.corpus import Bytes
from hotloop.cli.transformer import BYTE_VALUES

DISCOUNT = 0.75
"""Kneser and Ney's smoothing takes this from each pair that was seen, and shares it out to make room for the rest."""


def bigram_loss(training: Bytes, windows: Bytes) -> float:
    """The loss in nats per byte, on all but the first byte of each row of `windows`."""
    counts = np.zeros((BYTE_VALUES, BYTE_VALUES))
    np.add.at(counts, (training[:-1], training[1:]), 1)
    seen = counts > 0
    # A byte that has followed many different bytes is likely to follow a new one too.
    fallback = seen.sum(axis=0) + 1 / BYTE_VALUES
    # The floor gives a byte that never occurred the fallback's predictions.
    spare = DISCOUNT * np.maximum(seen.sum(axis=1, keepdims=True), 1)
    weights = counts - DISCOUNT * seen + spare * fallback / fallback.sum()
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    return float(-np.log(probabilities[windows[:, :-1], windows[:, 1:]]).mean())
