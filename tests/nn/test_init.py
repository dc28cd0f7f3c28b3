"""Initialisers draw from the distributions that PyTorch's do."""

import numpy as np
import pytest
import torch

import hotloop as hl
from hotloop import nn

CALLS = [
    "constant_(x, 0.3)",
    "zeros_(x)",
    "ones_(x)",
    "uniform_(x, -1, 3)",
    "normal_(x, 2, 0.5)",
    "xavier_uniform_(x, 2)",
    "xavier_normal_(x)",
    "kaiming_uniform_(x, 5**0.5)",
    "kaiming_uniform_(x, nonlinearity='tanh')",
    "kaiming_normal_(x, mode='fan_out', nonlinearity='relu')",
]


@pytest.mark.parametrize("call", CALLS)
def test_distribution(tier, call):
    torch.manual_seed(0)
    ours, theirs = (library.nn.Parameter(library.ones((200, 60, 3, 3)) * 9) for library in (hl, torch))
    for library, x in ((hl, ours), (torch, theirs)):
        assert eval(f"init.{call}", {"init": library.nn.init, "x": x}) is x
    assert ours.requires_grad and ours.is_leaf
    expected, levels = theirs.detach().numpy(), [0.02, 0.25, 0.5, 0.75, 0.98]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(expected, levels), atol=0.05 * expected.std())


def test_a_view_of_a_parameter_is_filled_in_place(tier):
    bias = nn.Parameter(hl.zeros(4))
    nn.init.ones_(bias[1:3])
    assert bias.tolist() == [0, 1, 1, 0]
    assert bias.is_leaf


@pytest.mark.parametrize("name", ["linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gain(name):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_fans_need_two_axes():
    with pytest.raises(ValueError, match="two or more axes"):
        nn.init.xavier_uniform_(hl.zeros(3))
