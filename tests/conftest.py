"""What every test starts from: a private kernel cache, a seeded generator, and the choice of tier."""

import os
import shutil
import tempfile

import pytest

import hotloop as hl

pytest.register_assert_rewrite("tiers")


def pytest_configure(config):
    # Workers and subprocesses inherit the variable, so one run shares one cache.
    if not hasattr(config, "workerinput"):
        folder = os.environ["HOTLOOP_CACHE_DIR"] = tempfile.mkdtemp(prefix="hotloop-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _fresh_start():
    """Work left pending would become part of the next test's first trace."""
    hl.random.seed(0)
    yield
    hl.sync()


@pytest.fixture(params=["eager", "compile"])
def tier(request):
    """Runs the test once on the reference kernels and once on compiled ones. Gives the mode's name."""
    with hl.mode(request.param):
        yield request.param
