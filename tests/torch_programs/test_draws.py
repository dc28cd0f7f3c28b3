"""Random draws follow PyTorch's generators, and have its distributions."""

import math

import pytest
import torch
from torch_programs.beside import fallbacks, plain

import hotloop as hl
from hotloop.torch import accelerate

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 6.0, 3.0])
DRAWS = {
    "rand_like": lambda x: torch.rand_like(x),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint_like": lambda x: torch.randint_like(x, -2, 5),
    "uniform_": lambda x: x.uniform_(-3, to=1),
    "normal_": lambda x: x.normal_(mean=2, std=3),
    "exponential_": lambda x: x.exponential_(4),
    "log_normal_": lambda x: x.log_normal_(0.5, 0.25),
    "random_": lambda x: x.long().random_(7),
    "bernoulli_": lambda x: x.bool().bernoulli_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "poisson": lambda x: torch.poisson(x * 3),
    "normal": lambda x: torch.normal(2.0, x * 3),
    "multinomial": lambda x: torch.multinomial(x[:4] * WEIGHTS, COUNT, replacement=True),
    "multinomial of one each": lambda x: (x[:, None] * WEIGHTS).multinomial(1, replacement=True)[:, 0],
    "multinomial without replacement": lambda x: (x[:, None] * WEIGHTS).multinomial(2)[:, 1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    torch.manual_seed(0)
    theirs = DRAWS[name](torch.ones(COUNT))
    with fallbacks(0):
        ours = plain(DRAWS[name](accelerate(torch.ones(COUNT))))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    # Kolmogorov and Smirnov's distance, which two samples of one distribution exceed once in 100,000 times.
    points = torch.cat([ours, theirs]).double()
    first, second = (torch.searchsorted(x.double().sort()[0], points, right=True) for x in (ours, theirs))
    assert (first - second).abs().max() / COUNT < 2.5 * math.sqrt(2 / COUNT)


def test_draws_follow_pytorchs_generators_and_leave_ours_alone():
    x, own_state = accelerate(torch.ones(4)), hl.random.get_state()
    torch.manual_seed(3)
    first, state, second = torch.randn_like(x), torch.get_rng_state(), torch.randn_like(x)
    assert first.tolist() != second.tolist()
    torch.set_rng_state(state)
    with torch.random.fork_rng():
        assert torch.randn_like(x).tolist() == second.tolist()
    assert x.normal_(generator=torch.Generator().manual_seed(3)).tolist() == first.tolist()
    assert torch.randn_like(x).tolist() == second.tolist()
    assert hl.random.get_state() == own_state


def test_weights_that_are_no_distribution_raise_when_the_draw_is_read():
    with pytest.raises(ValueError, match="multinomial"):
        accelerate(torch.tensor([0.5, math.nan])).multinomial(1).item()
