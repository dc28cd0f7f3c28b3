"""The benchmarks' workloads on a device: the host's losses, no needless traffic, and kernels that NVRTC accepts."""

import numpy as np
import pytest
from arrays.op_table import FAMILIES
from counting import counted
from devices import making_tensors_on
from small_workloads import shrink
from tiers import check_cases

import hotloop as hl
from benchmarks.contenders import prepare
from benchmarks.workloads import WORKLOADS
from hotloop.backends.gpu.kernels import KernelStore
from hotloop.backends.gpu.nvrtc import Nvrtc
from hotloop.runtime import devices

STEPS = 5


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(gpu, name, monkeypatch):
    if name in ("gpt", "cnn"):
        # These two have enough arithmetic to repay PoCL's optimiser.
        monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS", raising=False)
    backend = devices.backend(gpu)
    monkeypatch.setattr(backend, "store", store := KernelStore(backend.driver))
    shrink(name, monkeypatch)
    step, batches = prepare("hotloop", name, STEPS, awkward=True, device=gpu)
    losses = [step(batch) for batch in batches]
    with counted() as change:
        step(batches[-1])
    on_host, _ = prepare("hotloop", name, STEPS, awkward=True)
    np.testing.assert_allclose(losses, [on_host(batch) for batch in batches], rtol=2e-5)

    # `branchy` also reads a number in each turn of its loop, and each turn is a flush in both directions.
    reads = 1 + change.flushes // 2 if name == "branchy" else 1
    assert change.transfers == sum(isinstance(item, np.ndarray) for item in batches[-1]) + reads
    assert change.reference_launches == 0

    assert store._functions
    assert all(Nvrtc(90).machine_code(text)[0].startswith(b"\x7fELF") for text in store._functions)


def test_nvrtc_accepts_the_kernels_that_no_workload_has(gpu, monkeypatch):
    backend = devices.backend(gpu)
    monkeypatch.setattr(backend, "store", store := KernelStore(backend.driver))
    with making_tensors_on(gpu), hl.mode("compile"):
        for family in ("scans", "rows", "casts", "ordering"):
            check_cases(FAMILIES[family].cases("float32"))
    assert store._functions
    assert all(Nvrtc(90).machine_code(text)[0].startswith(b"\x7fELF") for text in store._functions)
