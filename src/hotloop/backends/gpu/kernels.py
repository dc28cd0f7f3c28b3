"""From kernels' descriptions to functions on the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from hotloop.backends.counters import COUNTERS
from hotloop.backends.gpu.attention_kernel import JoinParts, TiledAttention, generate_attention, generate_join
from hotloop.backends.gpu.control_kernels import Advance, Copy, generate_advance, generate_copy, generate_guard
from hotloop.backends.gpu.driver import Driver
from hotloop.backends.gpu.loop_grid import GridLoop
from hotloop.backends.gpu.loop_kernel import generate_loop
from hotloop.backends.gpu.matmul_kernel import TiledProduct, generate_product
from hotloop.backends.gpu.row_access import (
    LastEqual,
    Merge,
    RowAccess,
    generate_last_equal,
    generate_merge,
    generate_row_access,
)
from hotloop.backends.gpu.scalar_kernel import generate_scalar_loop
from hotloop.backends.gpu.scan import GridScan, generate_scan
from hotloop.backends.gpu.sorting import MergeRuns, Search, generate_merge_runs, generate_search
from hotloop.backends.gpu.source import KernelText, Source
from hotloop.caches import MOST_KERNELS, remember
from hotloop.compiler.scalars import ScalarLoop
from hotloop.compiler.tasks import Guard

GENERATORS: dict[type, Callable[[Any], Source]] = {
    GridLoop: generate_loop,
    TiledProduct: generate_product,
    TiledAttention: generate_attention,
    JoinParts: generate_join,
    RowAccess: generate_row_access,
    LastEqual: generate_last_equal,
    Merge: generate_merge,
    MergeRuns: generate_merge_runs,
    Search: generate_search,
    GridScan: generate_scan,
    ScalarLoop: generate_scalar_loop,
    Advance: generate_advance,
    Copy: generate_copy,
    Guard: generate_guard,
}


class KernelStore:
    """The kernels loaded lately. A plan holds on to its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._functions: dict[KernelText, Any] = {}

    def functions(self, kernels: Iterable[Hashable]) -> dict[Hashable, Any]:
        texts = {kernel: GENERATORS[type(kernel)](kernel).text() for kernel in dict.fromkeys(kernels)}
        found = {text: self._functions.get(text) for text in texts.values()}
        missing = [text for text, function in found.items() if function is None]
        for text, (function, was_cached) in zip(missing, self._driver.build(missing), strict=True):
            found[text] = function
            COUNTERS.kernels_compiled += not was_cached
            COUNTERS.kernels_loaded += was_cached
        return {kernel: remember(self._functions, text, found[text], MOST_KERNELS) for kernel, text in texts.items()}
