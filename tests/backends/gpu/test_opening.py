"""Opening devices that are old, new, full, busy or weak, with mocks of their drivers."""

import contextlib
import ctypes
import itertools
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from counting import counted
from cuda.bindings import driver as cu
from tiers import assert_close, assert_same, forget_traces, leaf, sample, special_values

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import optim
from hotloop.backends.gpu import cuda
from hotloop.backends.gpu.control_kernels import Copy, generate_copy
from hotloop.backends.gpu.nvrtc import Nvrtc
from hotloop.cli.info import describe
from hotloop.runtime import devices

OK, FULL = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
BUSY = cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE


@pytest.fixture
def unopened(monkeypatch):
    """The devices that a test opens are forgotten after it."""
    hl.sync()
    monkeypatch.setattr(devices, "_BACKENDS", {"cpu": devices.backend("cpu")})
    monkeypatch.setattr(devices, "ACCELERATORS", [])
    monkeypatch.setattr(devices, "_resolved", devices._resolved.__wrapped__)


class MockCuda:
    """As much of the driver as opening takes. `contexts` is the thread's stack, and its two functions are native."""

    def __init__(self):
        self.version, self.capabilities, self.refusals, self.stream_status = 13_000, [90], {}, OK
        self.contexts, self.retained, self._stage = [], [], ctypes.create_string_buffer(cuda._STAGE_BYTES)
        self.cuCtxPushCurrent, self.cuCtxPopCurrent = self.contexts.append, self.contexts.pop
        self.cuDevicePrimaryCtxRelease = self.retained.remove
        self.cuInit = self.cuEventCreate = self.cuStreamSynchronize = lambda argument: (OK,)
        self.cuDriverGetVersion = lambda: (OK, self.version)
        self.cuDeviceGetCount = lambda: (OK, len(self.capabilities))
        self.cuDeviceGet = lambda number: (OK, number)
        self.cuDeviceGetName = lambda length, number: (OK, b"Card %d\0" % number)
        self.cuDeviceGetAttribute = lambda what, n: (OK, divmod(self.capabilities[n], 10)["MINOR" in what.name])
        self.cuStreamCreate = lambda flags: (self.stream_status, 1)
        self.cuMemHostAlloc = lambda size, flags: (OK, ctypes.addressof(self._stage))
        self.cuDevicePrimaryCtxRetain = self._retain
        for name in ("CUresult", "CUdevice_attribute", "CUevent_flags", "CUstream_flags"):
            setattr(self, name, getattr(cu, name))

    def _retain(self, number):
        self.retained += [number] * (number not in self.refusals)
        return self.refusals.get(number, OK), number


@pytest.fixture
def mock_cuda(unopened, monkeypatch):
    monkeypatch.setattr(cuda, "cu", mock := MockCuda())
    return mock


@pytest.mark.parametrize(
    ("version", "capability", "message"),
    [
        (12_080, 90, r"Card 0 .* CUDA 12\.8, .* release 580"),
        (13_000, 70, r"Card 0 .* capability is 7\.0, .* 7\.5 or later"),
        (12_020, 61, r"capability is 6\.1"),
    ],
)
def test_an_old_card_or_driver_is_refused_with_what_is_needed(mock_cuda, version, capability, message):
    mock_cuda.version, mock_cuda.capabilities = version, [capability]
    with pytest.raises(RuntimeError, match=message):
        hl.zeros(1, device="cuda")
    assert mock_cuda.retained == []


def test_a_card_newer_than_nvrtc_gets_ptx():
    text = generate_copy(Copy()).text()
    assert Nvrtc(75).machine_code(text)[0].startswith(b"\x7fELF")
    for capability, target in ((95, b".target sm_90\n"), (990, b".target sm_")):
        code, _ = Nvrtc(capability).machine_code(text)
        assert target in code and code.endswith(b"\0")


def test_cards_that_cannot_be_opened_hide_no_other(mock_cuda):
    mock_cuda.capabilities, mock_cuda.refusals = [90, 90, 70, 86], {0: FULL, 1: BUSY}
    assert [x for x in hl.__array_namespace_info__().devices() if "cuda" in x] == ["cuda:3"]
    lines = describe().splitlines()
    assert "cuda:3 (Card 3)" in lines[2]
    for line, name, reason in zip(lines[3:], ("cuda", "cuda:1", "cuda:2"), ("is full", "another process", "7.5")):
        assert line.startswith(f"  Not {name}: ") and reason in line
    with pytest.raises(MemoryError, match="Card 0"):
        hl.zeros(1, device="cuda")
    mock_cuda.refusals.clear()
    assert devices.resolve("cuda:0") == "cuda"


def test_a_card_that_fills_up_while_opening_is_let_go(mock_cuda):
    mock_cuda.stream_status = FULL
    with pytest.raises(MemoryError):
        devices.resolve("cuda")
    assert (mock_cuda.retained, mock_cuda.contexts) == ([], [])


def test_ctrl_c_at_any_call_leaves_no_context_pushed(mock_cuda):
    def interrupt(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and frame.f_globals is not globals() and (left := left - 1) == 0:
            raise KeyboardInterrupt

    backend = devices.backend("cuda")
    for step in itertools.count(1):
        left = step
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                backend.wait()
            finally:
                sys.setprofile(None)
        assert mock_cuda.contexts == []
        if left > 0:
            break
    assert step > 6 and not backend.driver.lock._is_owned()


def test_opencl_devices_that_cannot_be_opened_hide_no_other(unopened, monkeypatch):
    cl = pytest.importorskip("pyopencl")

    def fail(*arguments):
        raise cl.RuntimeError("DEVICE_NOT_AVAILABLE")

    card = partial(SimpleNamespace, type=cl.device_type.GPU, max_work_group_size=256, extensions="", single_fp_config=0)
    cards = [card(name="Small", max_work_group_size=64), card(name="Busy"), card(name="Integrated")]
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(get_devices=x) for x in (fail, lambda: cards)])
    monkeypatch.setattr(cl, "Context", lambda listed: listed[0].name == "Busy" and fail())
    monkeypatch.setattr(cl, "CommandQueue", lambda context: SimpleNamespace(finish=lambda: None))
    printed = describe()
    assert "opencl:2 (Integrated; float64 runs on the host)" in printed
    assert "Not opencl: Small runs groups of at most 64" in printed
    assert "Not opencl:1: Busy could not be opened" in printed


@pytest.fixture
def weak(gpu, monkeypatch):
    """A second opening of the device, with no float64. Its name is its own, since ops keep their plans by name."""
    if not gpu.startswith("opencl"):
        pytest.skip("every CUDA device has float64")
    from hotloop.backends.gpu import opencl

    monkeypatch.setattr(opencl, "_device", lambda number, find=opencl._device: find(int(gpu.partition(":")[2] or 0)))
    monkeypatch.setattr(opencl, "_has_float64", lambda device: False)
    monkeypatch.setattr(devices, "_resolved", devices._resolved.__wrapped__)
    monkeypatch.setattr(devices, "_BACKENDS", dict(devices._BACKENDS))
    with hl.mode("compile"):
        yield devices.resolve("opencl:1000")
        forget_traces()


def test_without_float64_its_casts_keep_every_bit(weak):
    singles = np.random.default_rng(0).integers(0, 1 << 32, 5000, np.uint32).view(np.float32)
    singles = np.concatenate([singles, special_values("float32")])
    with np.errstate(all="ignore"):
        ties = singles.astype(float) + np.spacing(singles).astype(float) / 2
        doubles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special_values("float64")])
        for array, dtype in ((singles, "float64"), (doubles, "float32")):
            tensor = hl.asarray(array, device=weak)
            with counted() as change:
                result = hl.astype(tensor, getattr(hl, dtype))
            assert change.transfers == 0
            assert_same(result, array.astype(dtype))


def test_without_float64_float32_work_stays_on_the_device(weak):
    array = sample(100_003, "float32") + 3
    x = hl.asarray(array, device=weak)
    with counted() as change:
        mean = (x * 0.1).mean()
    assert change.transfers == 0
    assert_close(mean, np.float32(array.mean(dtype=float) * 0.1), 2e-7)


def test_without_float64_a_model_trains_and_float64_runs_on_the_host(weak):
    def results(device):
        hl.random.seed(0)
        x, wide = leaf(hl.asarray(sample((5, 3), "float32"), device=device)), hl.asarray(sample((3, 3)), device=device)
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()
        optim.AdamW([x], lr=0.1).step()
        column_sums = sum(((wide * n).sum(0) for n in range(1, 6)), wide.sum(0))
        scattered = hl.scatter_add(wide[0], [1, 1, 2], wide[1])
        return x.detach(), scattered, wide @ wide + hl.linspace(0, 1, 3, dtype=hl.float64, device=device), column_sums

    for ours, theirs in zip(results(weak), results("cpu")):
        assert_close(ours, theirs)
