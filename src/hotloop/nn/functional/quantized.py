"""A matrix in 8 or 4 bits, and the two things that layers do with one: multiply by it, and look up its rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from hotloop.arrays.conversion import asarray, value_of
from hotloop.arrays.creation import zeros
from hotloop.arrays.data_types import finfo
from hotloop.arrays.elementwise import clip, isfinite, round, sign, where
from hotloop.arrays.gradients import snapshot
from hotloop.arrays.padding import pad
from hotloop.arrays.requirements import required
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.backends.reference.kernels import Array
from hotloop.ir.contraction import matrix_product
from hotloop.ir.dtypes import bfloat16, float32, int8, promote
from hotloop.ir.elementwise import astype
from hotloop.ir.graph import Var, composite
from hotloop.ir.movement import matrix_transpose, reshape
from hotloop.ir.quantization import GROUP, dequantize, dequantized_type
from hotloop.ir.sizes import must_equal, product
from hotloop.ir.types import Type, same_shape
from hotloop.nn.module import Module
from hotloop.runtime.recorder import record

_CODES_OF_THE_EXTREME = {8: (127,), 4: (8, 7.5, 8.5, 7)}
"""With few levels, it pays to try several scales for each group, and even to clip its largest element."""


def _encoded(groups: Tensor, bits: int, largest: float) -> tuple[Tensor, Tensor]:
    """There is one more negative code than positive, so a group's largest element is given a negative one."""
    highest, lowest, limit = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True), 2 ** (bits - 1)
    extreme = where(highest > -lowest, highest, lowest)

    def codes_at(scales: Tensor) -> Tensor:
        codes = clip(round(groups / where(scales == 0, 1, scales)), -limit, limit - 1)
        # A code that rounds past the dtype's largest number would decode to infinity.
        return where(abs(codes * scales) > largest, codes - sign(codes), codes)

    def tried(code: float) -> tuple[Tensor, Tensor]:
        scales = (extreme / -code).astype(bfloat16)
        errors = (codes_at(scales) * scales - groups) / where(extreme == 0, 1, extreme)
        return scales, (errors**2).sum(-1, keepdims=True)

    def better(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return where(second[1] < first[1], second[0], first[0]), where(second[1] < first[1], second[1], first[1])

    scales = functools.reduce(better, map(tried, _CODES_OF_THE_EXTREME[bits]))[0]
    codes = codes_at(scales).astype(int8)
    if bits == 4:
        codes = (codes[..., : GROUP // 2] & 15) | (codes[..., GROUP // 2 :] << 4)
    return codes, scales[..., 0]


def _linear_type(x: Type, codes: Type, scales: Type, *bias: Type, size: int) -> Type:
    if not must_equal(x.shape[-1], dequantized_type(codes, scales, size=size).shape[1]):
        raise ValueError(f"{x} does not fit the codes {codes}")
    if bias and not same_shape(bias[0].shape, codes.shape[:1]):
        raise ValueError(f"the bias {bias[0]} does not fit the codes {codes}")
    return Type(x.dtype, (*x.shape[:-1], codes.shape[0]))


@composite(_linear_type, widens=False)
def _quantized_linear(x: Var, codes: Var, scales: Var, *bias: Var, size: int) -> Var:
    dtype = promote(x.dtype, float32)
    weight = astype(dequantize(codes, scales, size=size), dtype=dtype)
    rows = reshape(astype(x, dtype=dtype), (product(x.shape[:-1]), x.shape[-1]))
    result = matrix_product(rows, matrix_transpose(weight))
    result = result + astype(bias[0], dtype=dtype) if bias else result
    return reshape(astype(result, dtype=x.dtype), (*x.shape[:-1], codes.shape[0]))


_quantized_linear.is_costly = True
_quantized_linear.inner_size = lambda x, codes: 2 * codes[0] * codes[1] * GROUP


class QuantizedWeight(Module):
    """A frozen matrix of small integers, with a scale for every 32 elements of a row. `nn.quantize` makes these.

    `functional.linear` and `functional.embedding` take one as their weight. Indexing it, or `T`, gives plain tensors.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bits: int = 8) -> None:
        if weight.ndim != 2 or not weight.dtype.is_float or bits not in _CODES_OF_THE_EXTREME:
            raise ValueError(f"cannot quantize {weight.dtype} of shape {weight.shape} to {bits!r} bits")
        self.shape, self.dtype, self.bits = weight.shape, weight.dtype, int(bits)
        wide = self._padded(weight.detach().astype(float32))
        wide = required(wide, isfinite(wide), "quantize: a weight is not finite")
        largest = min(finfo(weight.dtype).max, finfo(float32).max)
        codes, scales = _encoded(wide.reshape(len(wide), wide.shape[1] // GROUP, GROUP), self.bits, largest)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales.copy())
        # The codes are padded to whole groups, so it takes this empty tensor to refuse a state of another width.
        self.register_buffer("columns", zeros((0, weight.shape[1]), dtype=int8, device=weight.device))

    def _padded(self, x: Tensor) -> Tensor:
        missing = -self.shape[1] % GROUP
        return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)]) if missing else x

    def _decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        elements = wrap(record(dequantize, (value_of(codes), value_of(scales)), (codes.shape[-1],)))
        return asarray(elements[:, : self.shape[1]] if self.shape[1] % GROUP else elements, dtype=self.dtype)

    @property
    def device(self) -> str:
        """Where the codes are."""
        return self.codes.device

    def dequantize(self) -> Tensor:
        """The elements, read-only."""
        return snapshot(self._decoded(self.codes, self.scales))

    @property
    def T(self) -> Tensor:
        """The transpose of `dequantize()`."""
        return self.dequantize().T

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Tensor:
        # Only the rows that are asked for are decoded, or a loop over all of them would take quadratic time.
        if isinstance(key, slice):
            return snapshot(self._decoded(self.codes[key], self.scales[key]))
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            return snapshot(self._decoded(self.codes[key][None], self.scales[key][None])[0])
        if isinstance(key, Tensor) and key.dtype.is_integer:
            return snapshot(self._rows(key))
        return self.dequantize()[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.dequantize().__array__(dtype, copy)

    def _rows(self, indices: Tensor) -> Tensor:
        flat = indices.reshape(-1)
        return self._decoded(self.codes[flat], self.scales[flat]).reshape(*indices.shape, self.shape[1])

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1:] != self.shape[1:] or (bias is not None and bias.shape != self.shape[:1]):
            shapes = f"an input of shape {x.shape}" + ("" if bias is None else f" and a bias of shape {bias.shape}")
            raise ValueError(f"linear: {shapes} cannot go with a weight of shape {self.shape}")
        if x.dtype is not self.dtype:
            raise TypeError(f"linear: got {x.dtype} and {self.dtype} together; convert the input with astype")
        operands = [value_of(y) for y in (self._padded(x), self.codes, self.scales, bias) if y is not None]
        return wrap(record(_quantized_linear, operands, (GROUP * self.bits // 8,)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Another dtype changes what the weight computes in, and not how it is stored."""
        example = fn(zeros(0, dtype=self.dtype, device=self.device))
        self.dtype = example.dtype
        return super()._apply(lambda x: asarray(x, device=example.device))

    def extra_repr(self) -> str:
        return f"shape={self.shape}, bits={self.bits}"
