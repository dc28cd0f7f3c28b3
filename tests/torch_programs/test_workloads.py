"""The benchmarks' PyTorch programs, at small odd sizes, give eager's losses and never fall back."""

import numpy as np
import pytest
from small_workloads import shrink
from torch_programs.beside import fallbacks

from benchmarks.contenders import in_torch
from benchmarks.workloads import WORKLOADS
from hotloop.torch import accelerate


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, monkeypatch):
    shrink(name, monkeypatch)

    def losses(convert):
        sizes, weights, batches = WORKLOADS[name].generate(3, True)
        step = in_torch.train(convert(in_torch.MODELS[WORKLOADS[name].model](sizes)), weights, "cpu")
        return [step(batch) for batch in batches]

    with fallbacks(0):
        np.testing.assert_allclose(losses(accelerate), losses(lambda model: model), rtol=2e-5)
