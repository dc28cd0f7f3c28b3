"""DLPack, in both directions. NumPy does the work, on capsules that are disguised as ones that it knows.

To NumPy, bfloat16 is uint16, and CUDA's memory is the host's, which it is never asked to read. OpenCL tensors go
through the host.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from hotloop.arrays.conversion import asarray, value_of, would_cut_gradient
from hotloop.arrays.creation import arange, zeros
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.backends.interface import Sharing
from hotloop.backends.reference.kernels import Array
from hotloop.ir.dtypes import as_dtype, bfloat16, int64
from hotloop.runtime import devices
from hotloop.runtime.flush import READ_IN_JIT, compute
from hotloop.runtime.state import is_readable
from hotloop.runtime.values import HOST, new_value, value_type

_HOST_DEVICE = (1, 0)
_CUDA = 2
_UNSIGNED_CODE, _BFLOAT_CODE = 1, 4
_VERSIONED, _FLAGS_OFFSET, _IS_COPIED = b"dltensor_versioned", 24, 2
_TENSOR_OFFSETS = {b"dltensor": 0, _VERSIONED: 32}
"""By a capsule's name: where its `DLTensor` starts."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """A `DLTensor`, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("this is not a DLPack capsule, or it has been used already")
    return _Header.from_address(_capsule_address(capsule, name) + _TENSOR_OFFSETS[name])


def _sharing(device: str) -> Sharing | None:
    return None if device is HOST else devices.accelerator(device).sharing


def dlpack_device(x: Tensor) -> tuple[int, int]:
    sharing = _sharing(x.device)
    return _HOST_DEVICE if sharing is None else (_CUDA, sharing.number)


def _lent(x: Tensor, sharing: Sharing, is_shared: bool) -> Array:
    """The work is finished on return, so it is ready for whichever stream the consumer names."""
    if not is_readable():
        raise RuntimeError(READ_IN_JIT)
    x = x if is_shared or x._value is not None else wrap(value_of(x.detach()))
    root = x._root()
    buffer = compute(root) if is_shared else devices.backend(x.device).copy(compute(root))
    return x._view_of(np.ndarray(root.type.shape, x.dtype.numpy, sharing.lend(buffer, is_shared)))


def _refuse_tracked(x: Tensor) -> None:
    if would_cut_gradient(x):
        raise BufferError("this tensor requires a gradient, and none flows through DLPack; pass x.detach()")


def _with_no_negative_stride(array: Array) -> Array:
    """DLPack allows one, but PyTorch ends the process on it. A copy never has any."""
    if min(array.strides, default=0) >= 0:
        return array
    if array.size and any(length > 1 and stride < 0 for length, stride in zip(array.shape, array.strides)):
        raise BufferError("a reversed view is exported only as a copy, and copy=False forbids one")
    return np.lib.stride_tricks.as_strided(array, strides=[abs(stride) for stride in array.strides])


def to_dlpack(
    x: Tensor, stream: Any, max_version: tuple[int, int] | None, dl_device: tuple[int, int] | None, copy: bool | None
) -> Any:
    """Consumers may ignore DLPack's read-only flag, so they get a copy unless they forbid one."""
    _refuse_tracked(x)
    if copy is False and (max_version is None or max_version[0] < 1):
        raise BufferError("a tensor is shared only as read-only, which takes DLPack 1.0; allow a copy")
    sharing = _sharing(x.device) if dl_device is None or tuple(dl_device) != _HOST_DEVICE else None
    if sharing is not None and dl_device is not None and tuple(dl_device) != dlpack_device(x):
        raise BufferError(f"a tensor on {x.device} goes only to that device or to the host; see to_device")
    if sharing is not None:
        array, stream, dl_device = _lent(x, sharing, copy is False), None, None
    elif copy is False and x.device is not HOST:
        raise BufferError(f"a tensor on {x.device} reaches the host only as a copy, and copy=False forbids one")
    else:
        array = x.numpy() if copy is False else np.array(x._elements())
    disguised = array.view(np.uint16) if x.dtype is bfloat16 else array
    capsule = _with_no_negative_stride(disguised).__dlpack__(
        stream=stream, max_version=max_version, dl_device=dl_device
    )
    if copy is not False and _capsule_name(capsule) == _VERSIONED:
        ctypes.c_uint64.from_address(_capsule_address(capsule, _VERSIONED) + _FLAGS_OFFSET).value |= _IS_COPIED
    if sharing is not None:
        _header(capsule).device[:] = dlpack_device(x)
    if x.dtype is bfloat16:
        _header(capsule).code = _BFLOAT_CODE
    return capsule


class _Disguising:
    """Stands between a producer and NumPy."""

    def __init__(self, producer: Any, stream: int | None) -> None:
        self._producer, self._stream, self.is_bfloat16 = producer, stream, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options if self._stream is None else {**options, "stream": self._stream})
        header = _header(capsule)
        if self._stream is not None:
            header.device[:] = _HOST_DEVICE
        if (header.code, header.bits) == (_BFLOAT_CODE, 16):
            header.code, self.is_bfloat16 = _UNSIGNED_CODE, True
        return capsule


def _copied_on(device: str, sharing: Sharing, array: Array) -> Tensor:
    """Copies the bytes that the array spans, and picks its elements from those if it has strides."""
    dtype = as_dtype(array.dtype)
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
    buffer = sharing.copy_from(low, high - low)
    if array.flags.c_contiguous:
        return wrap(new_value(value_type(dtype, array.shape, device), buffer))
    positions = zeros((), dtype=int64, device=device) + (array.ctypes.data - low) // dtype.itemsize
    for length, stride in zip(array.shape, array.strides):
        positions = positions[..., None] + arange(length, device=device) * (stride // dtype.itemsize)
    return wrap(new_value(value_type(dtype, ((high - low) // dtype.itemsize,), device), buffer))[positions]


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A copy of any array that speaks DLPack, with no history. Only one of our own tensors can be shared."""
    if isinstance(x, Tensor):
        _refuse_tracked(x)
        return asarray(x.detach(), device=device, copy=copy is not False)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; see asarray")
    if copy is False:
        raise BufferError("from_dlpack: data from another library is always copied, and copy=False forbids that")
    kind, number = x.__dlpack_device__()
    source = devices.resolve(f"cuda:{number}") if kind == _CUDA else HOST
    sharing = _sharing(source)
    producer = _Disguising(x, None if sharing is None else sharing.stream)
    array = np.from_dlpack(producer)
    array = array.view(bfloat16.numpy) if producer.is_bfloat16 else array
    return asarray(array if sharing is None else _copied_on(source, sharing, array), device=device)
