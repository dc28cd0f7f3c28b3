"""What every test starts from: a private kernel cache, a seeded generator, and the choice of tier."""

import os
import shutil
import tempfile

import pytest
from tiers import forget_traces

import hotloop as hl


def pytest_configure(config):
    # Workers and subprocesses inherit the variable, so one run shares one cache.
    if not hasattr(config, "workerinput"):
        folder = os.environ["HOTLOOP_CACHE_DIR"] = tempfile.mkdtemp(prefix="hotloop-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _fresh_start():
    """Pending work, and the traces seen so far, would make a test's plans depend on which tests ran before it."""
    hl.random.seed(0)
    yield
    forget_traces()


@pytest.fixture(params=["eager", "compile"])
def tier(request):
    """Runs the test once on the reference kernels and once on compiled ones. Gives the mode's name."""
    with hl.mode(request.param):
        yield request.param
