"""A quick set of whole random programs gives the oracle's results. `python -m generated.run` runs many more."""

import gc

import pytest
from generated.kinds import KINDS, check_seed

COUNTS = {"mixed": 70, "resized": 15, "threads": 15, "halves": 40, "failure": 50, "failure on threads": 50}
COUNTS |= {"loops": 20, "rolled loops": 20, "unrolled loops": 8, "rolled mixed": 15, "rolled failure": 10}
COUNTS |= {"mixed, op by op": 8}
LARGE_COUNT = 2


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """The collector would otherwise walk all of PyTorch's objects every few programs."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize(("kind", "seed"), [(x, seed) for x in KINDS for seed in range(COUNTS.get(x, LARGE_COUNT))])
def test_program_agrees_with_the_oracle(kind, seed):
    check_seed(kind, seed)


@pytest.mark.parametrize("seed", range(12))
def test_program_on_a_gpu(seed, gpu):
    check_seed("mixed", seed, gpu)


@pytest.mark.parametrize("seed", range(3))
def test_loops_on_a_gpu(seed, gpu):
    check_seed("loops", seed, gpu)
