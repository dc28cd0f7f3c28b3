"""Copies, and conversions to other dtypes and devices."""

from __future__ import annotations

from typing import Any

import torch

import hotloop as hl
from hotloop.ir.dtypes import DType
from hotloop.torch.arguments import cast, device_name, element, need
from hotloop.torch.dispatch import ENTRIES, overrides, translates
from hotloop.torch.fallback import fall_back
from hotloop.torch.nesting import mapped
from hotloop.torch.tensor import HOTLOOP_DTYPES, Tensor
from hotloop.torch.translations.views import keeps_memory

_CASTS = {
    "bfloat16": hl.bfloat16,
    "bool": hl.bool,
    "byte": hl.uint8,
    "cdouble": hl.complex128,
    "cfloat": hl.complex64,
    "char": hl.int8,
    "double": hl.float64,
    "float": hl.float32,
    "half": hl.float16,
    "int": hl.int32,
    "long": hl.int64,
    "short": hl.int16,
}
_VIEWS_WITH_COPIES = (
    *("as_strided", "diagonal", "expand", "narrow", "permute", "select", "split", "split_with_sizes", "squeeze"),
    *("t", "transpose", "unbind", "unfold", "unsqueeze", "view"),
)


@translates("Tensor.to")
def _converted(
    input: hl.Tensor,
    *rest: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> hl.Tensor:
    if rest and rest[0].__class__ is not torch.dtype:
        device, rest = rest[0], rest[1:]
    if rest:
        dtype, copy = rest[0], copy or any(rest[2:])
    result = cast(input, input.dtype if dtype is None else HOTLOOP_DTYPES[dtype])
    result = result.to_device(device_name(device, input.device))
    if memory_format is torch.contiguous_format:
        # Unlike `contiguous`, this copies only what has its channels last.
        need(copy or result is not input or input.ndim not in (4, 5) or keeps_memory(input, memory_format))
    elif memory_format is not None and memory_format is not torch.preserve_format:
        copy = not keeps_memory(input, memory_format) or copy
    return input.copy() if copy and result is input else result


_convert = ENTRIES[torch.Tensor.to]
translates("Tensor.to")(lambda input, dtype: cast(input, HOTLOOP_DTYPES[dtype]))
_convert_dtype = ENTRIES[torch.Tensor.to]


@overrides("Tensor.to")
def _to(tensor: Any, *rest: Any, **named: Any) -> Any:
    """Of another tensor it takes only the device and the dtype, so a plain tensor stays plain."""
    if len(rest) == 1 and rest[0].__class__ is torch.dtype and not named and tensor.__class__ is Tensor:
        return tensor if rest[0] is tensor.dtype else _convert_dtype(tensor, rest[0])
    if rest and isinstance(rest[0], torch.Tensor):
        return tensor.to(rest[0].device, rest[0].dtype, *rest[1:], **named)
    if not isinstance(tensor, Tensor):
        return fall_back(torch.Tensor.to, (tensor, *rest), named)
    return _convert(tensor, *rest, **named)


overrides("Tensor.type_as")(lambda input, other: input.to(other.device, other.dtype))
translates("Tensor.to_dense")(lambda input: input)
translates("Tensor.cpu")(lambda input, **named: _converted(input, "cpu", **named))


@translates("Tensor.cuda")
def _cuda(input: hl.Tensor, device: Any = None, non_blocking: bool = False, **named: Any) -> hl.Tensor:
    need(device is None or torch.device(device).type == "cuda")
    return _converted(input, "cuda" if device is None else device, **named)


def _casts_to(name: str, dtype: DType) -> None:
    @translates(f"Tensor.{name}")
    def converted(input: hl.Tensor, *, memory_format: Any = None) -> hl.Tensor:
        result = cast(input, dtype)
        return _converted(input, memory_format=memory_format) if memory_format and result is input else result


for _name, _dtype in _CASTS.items():
    _casts_to(_name, _dtype)


@overrides("Tensor.type")
def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **named: Any) -> Any:
    if dtype.__class__ is torch.dtype:
        return tensor.to(dtype, **named)
    example = torch.empty(0, dtype=tensor.dtype, device=tensor.device).type(dtype)
    return example if dtype is None else tensor.to(example, **named)


def _copies_view(name: str) -> None:
    def entry(input: Any, *rest: Any, out: Any = None, **named: Any) -> Any:
        if out is not None:
            return fall_back(getattr(torch, f"{name}_copy"), (input, *rest), {**named, "out": out})
        views = getattr(input, name)(*rest, **named)
        return mapped(lambda view: view.clone(memory_format=torch.contiguous_format), views)

    overrides(f"{name}_copy")(entry)


for _name in _VIEWS_WITH_COPIES:
    _copies_view(_name)


@translates("Tensor.copy_")
def _copy_(input: hl.Tensor, src: Any, non_blocking: bool = False) -> hl.Tensor:
    if isinstance(src, hl.Tensor):
        need(src.ndim <= input.ndim)
        input[...] = cast(src, input.dtype).to_device(input.device)
        return input
    return _fill_(input, src)


@translates("fill_")
def _fill_(input: hl.Tensor, value: Any) -> hl.Tensor:
    input[...] = element(value, input.dtype, input.device)
    return input


translates("zero_")(lambda input: _fill_(input, 0))
translates("torch.fill")(lambda input, value: _fill_(input.copy(), value))
