"""The baseline is a fair one: a true distribution, and near the best that a bigram model can do."""

import math

import numpy as np
import pytest

from hotloop.cli.bigram import bigram_loss


@pytest.mark.parametrize("previous", b"a!")
def test_probabilities_sum_to_one_after_seen_and_unseen_bytes(previous):
    training = np.frombuffer(b"abracadabra", dtype=np.uint8)
    losses = [bigram_loss(training, np.array([[previous, byte]], dtype=np.uint8)) for byte in range(256)]
    assert all(map(math.isfinite, losses))
    assert sum(math.exp(-loss) for loss in losses) == pytest.approx(1)


def test_the_loss_on_a_markov_chain_is_its_entropy():
    walk = (np.random.default_rng(0).integers(4, size=20_000).cumsum() % 50).astype(np.uint8)
    assert bigram_loss(walk[:18_000], walk[None, 18_000:]) == pytest.approx(math.log(4), abs=0.03)
