"""Describes the devices, the processor, and which ops each device has native kernels for."""

import platform
import textwrap
from collections.abc import Iterable

import numpy as np

import hotloop as hl
from hotloop.backends import disk_cache
from hotloop.backends.reference.kernels import KERNELS
from hotloop.compiler.registry import Registry
from hotloop.ir import movement
from hotloop.ir.dtypes import ALL, COMPLEX, FLOATS, INTEGERS, DType
from hotloop.ir.elementwise import Elementwise
from hotloop.ir.graph import Op
from hotloop.ir.indexing import fail_if
from hotloop.ir.types import Type
from hotloop.runtime import devices

_WIDTH = 100
_FAMILIES = {"integers": INTEGERS, "real floats": FLOATS, "complex": COMPLEX}


def _wrapped(words: Iterable[str], indent: int) -> str:
    return textwrap.fill(" ".join(words), _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * indent)


def _computes_in(op: Op, dtype: DType) -> bool:
    """An elementwise op refuses some dtypes and converts others, whatever its kernels would take."""
    if not isinstance(op, Elementwise):
        return True
    try:
        return op.operand_dtypes([Type(hl.bool, ()), Type(dtype, ())])[-1] is dtype
    except TypeError:
        return False


def _named(dtypes: list[DType]) -> str:
    families = {dtype: name for name, family in _FAMILIES.items() if set(family) <= set(dtypes) for dtype in family}
    return ", ".join(dict.fromkeys(families.get(dtype, dtype.name) for dtype in dtypes))


def _support(op: Op, registry: Registry) -> str:
    choices = {dtype: registry.select(op, {dtype}) for dtype in ALL if _computes_in(op, dtype)}
    rewritten = {dtype for rewriter in registry.rewriters if op in rewriter.ops for dtype in rewriter.dtypes}
    exact = [dtype for dtype, choice in choices.items() if dtype in rewritten or (choice and not choice.casts)]
    widened = [dtype for dtype, choice in choices.items() if choice is not None and choice.casts]
    parts = [f"{how} for {_named(dtypes)}" for how, dtypes in (("native", exact), ("widened", widened)) if dtypes]
    return "; ".join(parts) or "on NumPy for every dtype"


def _kernel_lines(registry: Registry) -> list[str]:
    groups: dict[str, list[str]] = {}
    for op in KERNELS:
        # The compiler itself lowers these, on every device.
        if op is not fail_if and op.infer.__module__ != movement.__name__:
            groups.setdefault(_support(op, registry), []).append(op.name)
    return [line for support, names in groups.items() for line in (f"  {support}:", _wrapped(sorted(names), 6))]


def _with_model(device: str) -> str:
    driver = getattr(devices.backend(device), "driver", None)
    if driver is None:
        return device
    return f"{device} ({driver.name}{'' if driver.has_float64 else '; float64 runs on the host'})"


def describe() -> str:
    from hotloop.backends.cpu import llvm

    target, troubles = llvm.host_target(), devices.survey()
    available = [device for device, trouble in troubles.items() if trouble is None]
    features = sorted(feature[1:] for feature in target.features.split(",") if feature.startswith("+"))
    lines = [
        f"Hotloop {hl.__version__} on Python {platform.python_version()}, NumPy {np.__version__}, LLVM {llvm.VERSION}",
        f"Kernel cache: {disk_cache.folder()}",
        f"Devices: {', '.join(map(_with_model, available))}",
        *(f"  Not {device}: {trouble}" for device, trouble in troubles.items() if trouble is not None),
        "",
        f"Processor: {target.cpu}, {target.triple}, {target.vector_bits}-bit vectors; threads: {hl.get_num_threads()}",
        _wrapped(features, 2),
    ]
    for device in available:
        lines += ["", f"Kernels of the primitives on {device}", *_kernel_lines(devices.backend(device).registry)]
    note = (
        "Every other op is made of these, and of views, slices and joins, which are always native. A widened dtype is "
        "cast to a wider one and back, in the same kernel. A dtype that is not listed runs on NumPy, on the host, "
        "inside an otherwise compiled plan."
    )
    return "\n".join([*lines, "", _wrapped([note], 0)])
