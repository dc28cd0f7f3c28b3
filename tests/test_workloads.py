"""The benchmarks' workloads at small odd sizes: compiled on several threads, they give the reference tier's losses."""

import numpy as np
import pytest
from counting import counted
from small_workloads import shrink
from tiers import threads

import hotloop as hl
from benchmarks.contenders import prepare
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, monkeypatch):
    shrink(name, monkeypatch)

    def losses(mode):
        step, batches = prepare("hotloop", name, 4, awkward=True)
        with hl.mode(mode), threads(3):
            return [step(batch) for batch in batches]

    expected = losses("eager")
    with counted() as change:
        np.testing.assert_allclose(losses("compile"), expected, rtol=2e-5)
    assert change.native_launches and not change.reference_launches
