"""Finds the device of a loop that is given no tensor, from the tensors that its function captures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hotloop.arrays.conversion import device_of
from hotloop.arrays.tensor import Tensor
from hotloop.runtime import devices
from hotloop.runtime.values import MixedDevices

T = TypeVar("T")


def on_its_device(given: Sequence[Any], record_on: Callable[[str], T]) -> T:
    """What a function captures shows only when it runs, so each open device is tried until none is mixed."""
    device = device_of(*given)
    candidates = [] if any(isinstance(x, Tensor) for x in given) else devices.opened_accelerators()
    for following in candidates:
        with contextlib.suppress(MixedDevices):
            return record_on(device)
        device = following
    return record_on(device)
