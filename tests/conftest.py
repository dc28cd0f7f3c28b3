"""What every test starts from: a private kernel cache, a seeded generator, and the choice of tier."""

import gc
import os
import shutil
import tempfile

import pytest
from devices import making_tensors_on, require
from tiers import forget_traces, rolled, unrolled

import hotloop as hl


def pytest_addoption(parser):
    parser.addoption("--device", help="run on this device every test that takes place, tier or gpu, and no others")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_opencl: runs on OpenCL too in the default run")
    # Workers and subprocesses inherit the variable, so one run shares one cache.
    if not hasattr(config, "workerinput"):
        if not (folder := os.environ.get("HOTLOOP_TEST_CACHE_DIR")):
            folder = tempfile.mkdtemp(prefix="hotloop-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["HOTLOOP_CACHE_DIR"] = folder
        os.environ["POCL_CACHE_DIR"] = os.path.join(folder, "pocl")
        # The workers take a core each, and the oracles' idle threads would spin on the others'.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # PoCL would spend several times longer optimising these kernels than running them.
        os.environ.setdefault("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")


@pytest.fixture(autouse=True)
def _fresh_start():
    """Pending work, and the traces seen so far, would make a test's plans depend on which tests ran before it."""
    hl.random.seed(0)
    yield
    hl.set_default_dtype(hl.float32)
    forget_traces()


def pytest_collection_finish():
    """Modules record ops as they are imported, which would join the trace of whichever test ran first."""
    forget_traces()
    # Every full collection would otherwise walk all of PyTorch's objects, and all the tests.
    gc.freeze()


def pytest_generate_tests(metafunc):
    """A `place` is a device with a mode. A `tier` leaves out "auto"."""
    chosen, is_marked = metafunc.config.getoption("device"), metafunc.definition.get_closest_marker("on_opencl")
    if "place" in metafunc.fixturenames:
        modes = ["eager", "compile"] if "tier" in metafunc.fixturenames else ["eager", "auto", "compile"]
        places = [(chosen or "cpu", mode) for mode in modes]
        if is_marked and not chosen:
            # Cold ops are plans too, so "auto" stands for both other modes; PoCL takes long over each kernel.
            places.append(("opencl", modes[1]))
        ids = [mode if device == "cpu" else f"{device}-{mode}" for device, mode in places]
        metafunc.parametrize("place", places, ids=ids, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        wanted = [item for item in items if {"gpu", "place"}.intersection(item.fixturenames)]
        config.hook.pytest_deselected(items=list(set(items).difference(wanted)))
        items[:] = wanted


@pytest.fixture
def place(request):
    """Runs the test in each mode. Gives the mode's name."""
    device, mode = request.param
    with making_tensors_on(device), hl.mode(mode):
        yield mode


@pytest.fixture
def tier(place):
    """Runs the test once op by op and once on fused kernels. Gives the mode's name."""
    return place


@pytest.fixture(params=["rolled", "unrolled"])
def rolling(request):
    """Runs the test once with its loops as calls of fragments, and once with a plan for each whole trace."""
    with rolled() if request.param == "rolled" else unrolled():
        yield request.param


@pytest.fixture
def gpu(request):
    return require(request.config.getoption("device") or "opencl")
