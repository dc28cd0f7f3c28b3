"""Runs tests that were written for the host on another device."""

import contextlib
import functools
import inspect
import os
import sys

import pytest

import hotloop as hl
from hotloop import nn
from hotloop.runtime import devices

_MAKERS = {
    hl: ("asarray", "arange", "empty", "eye", "full", "linspace", "ones", "zeros"),
    hl.random: ("normal", "permutation", "randint", "uniform"),
}


def require(device):
    """OpenCL is optional outside CI. A device that was asked for by name is not."""
    try:
        found = devices.resolve(device)
    except (ImportError, RuntimeError) as error:
        if device != "opencl" or os.environ.get("HOTLOOP_TEST_REQUIRE_OPENCL"):
            raise
        pytest.skip(str(error))
    if found.startswith("opencl"):
        # No kernel includes pyopencl's headers, and their path would keep two Pythons from sharing PoCL's cache.
        sys.modules["pyopencl"]._DEFAULT_INCLUDE_OPTIONS = []
    return found


def _placing(make, device):
    @functools.wraps(make)
    def made_there(*arguments, **keywords):
        return make(*arguments, **{"device": device, **keywords})

    return made_there


@contextlib.contextmanager
def making_tensors_on(device):
    """Only the public names change. Hotloop's own code imports the originals, so its tensors must follow unaided."""
    with pytest.MonkeyPatch.context() as patch:
        if device != "cpu":
            require(device)
            for namespace, names in _MAKERS.items():
                for name in names:
                    patch.setattr(namespace, name, _placing(getattr(namespace, name), device))
            for layer in vars(nn).values():
                if inspect.isclass(layer) and "device" in inspect.signature(layer.__init__).parameters:
                    patch.setattr(layer, "__init__", _placing(layer.__init__, device))
        yield device
