"""The CPU as a device: what it offers natively, and how it loads a plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from hotloop.backends.cpu.attention_lowering import lower_attention
from hotloop.backends.cpu.elementwise import EMITTERS
from hotloop.backends.cpu.encodings import lower_decoded
from hotloop.backends.cpu.executable import CpuExecutable
from hotloop.backends.cpu.fourier_kernel import lower_fourier
from hotloop.backends.cpu.fourier_lengths import BY_OTHER_LENGTHS
from hotloop.backends.cpu.kernels import KernelStore
from hotloop.backends.cpu.linking import link
from hotloop.backends.cpu.matmul_lowering import lower_product
from hotloop.backends.cpu.memory import aligned_empty
from hotloop.backends.cpu.resampling_kernel import lower_resampling
from hotloop.backends.cpu.row_access import lower_last_equal, lower_put, lower_put_in_groups, lower_take, suits_groups
from hotloop.backends.cpu.scan_kernel import lower_scan
from hotloop.backends.cpu.search_kernel import lower_search
from hotloop.backends.cpu.sort_kernels import sort_rows
from hotloop.backends.cpu.target import Target
from hotloop.backends.cpu.triangle_kernels import lower_factoring, lower_substitution
from hotloop.backends.cpu.window_lowering import lower_thin_correlation, lower_thin_gradient
from hotloop.backends.cpu.winograd import lower_patch_product, may_suit_winograd
from hotloop.backends.interface import Linker
from hotloop.backends.reference.kernels import Array
from hotloop.compiler.attention import suits_kernel
from hotloop.compiler.complex_parts import ON_PARTS
from hotloop.compiler.factoring import BY_FACTORS
from hotloop.compiler.loops import share_among_widths
from hotloop.compiler.lowering import lower_elementwise, lower_reduction
from hotloop.compiler.plan import Plan, urgent_steps
from hotloop.compiler.products import lower_as_reduction
from hotloop.compiler.registry import Registry, Scheduler
from hotloop.compiler.scalars import lower_loop
from hotloop.compiler.scheduling import schedule
from hotloop.compiler.sorting import lower_argsort
from hotloop.ir import reductions
from hotloop.ir.attention import attention, attention_gradients
from hotloop.ir.complex_numbers import PART_OPS
from hotloop.ir.contraction import matrix_product
from hotloop.ir.convolution import patch_product, thin_correlation, thin_gradient
from hotloop.ir.dtypes import (
    ALL,
    COMPLEX,
    INTEGERS,
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
)
from hotloop.ir.elementwise import astype, reinterpret
from hotloop.ir.fourier import fft, irfft, rfft
from hotloop.ir.indexing import combine_rows, last_equal, put_in_groups, put_rows, take_rows
from hotloop.ir.quantization import decoded
from hotloop.ir.resampling import resample, transposed_resample
from hotloop.ir.sorting import argsort
from hotloop.ir.triangles import cholesky_block, lu, substitute
from hotloop.ir.turns import repeat
from hotloop.ir.types import Type

_FLOATS = (float32, float64)
_COMPUTED = (bool_, *INTEGERS, *_FLOATS)


def _have_elements(operands: Sequence[Type]) -> bool:
    return not any(0 in x.shape for x in operands)


class CpuBackend:
    def __init__(self, target: Target) -> None:
        self._store = KernelStore(target)
        self.linker: Linker | None = functools.partial(link, self._store)
        scheduler = Scheduler(functools.partial(share_among_widths, lanes=target.lanes), urgent_steps, schedule)
        self.registry = registry = Registry(target.lanes, scheduler, (ON_PARTS, BY_OTHER_LENGTHS, BY_FACTORS))
        halves = (float16, bfloat16) if target.has("f16c") or not target.is_x86 else (bfloat16,)
        registry.offer([*EMITTERS, reinterpret], _COMPUTED, lower_elementwise)
        registry.offer([astype], _COMPUTED + halves, lower_elementwise)
        registry.offer([reductions.cumulative_sum, reductions.cumulative_prod], _COMPUTED + halves, lower_scan)
        registry.offer([reductions.sum_, reductions.prod, reductions.max_, reductions.min_], _COMPUTED, lower_reduction)
        registry.offer([matrix_product], _FLOATS, functools.partial(lower_product, target))
        registry.offer([matrix_product], INTEGERS, lower_as_reduction)
        registry.offer_composites(
            [attention, attention_gradients], suits_kernel, functools.partial(lower_attention, target)
        )
        registry.offer_composites([decoded], lambda operands: True, lower_decoded)
        registry.offer(PART_OPS, (*_FLOATS, *COMPLEX), lower_elementwise)
        registry.offer([lu, cholesky_block], (*_FLOATS, int64), lower_factoring)
        registry.offer([substitute], _FLOATS, functools.partial(lower_substitution, target.lanes))
        registry.offer([fft, rfft, irfft], (*_FLOATS, *COMPLEX), functools.partial(lower_fourier, target.lanes))
        registry.offer([argsort], (int32, int64), functools.partial(lower_argsort, sort_rows))
        registry.offer([reductions.searchsorted], _COMPUTED, lower_search)
        registry.offer_composites([thin_correlation], _have_elements, functools.partial(lower_thin_correlation, target))
        registry.offer_composites([thin_gradient], _have_elements, functools.partial(lower_thin_gradient, target))
        registry.offer_composites(
            [resample, transposed_resample], _have_elements, functools.partial(lower_resampling, target.lanes)
        )
        registry.offer_composites(
            [patch_product],
            functools.partial(may_suit_winograd, target),
            functools.partial(lower_patch_product, target),
        )
        registry.offer([repeat], ALL, lower_loop)
        registry.offer([take_rows], ALL, lower_take)
        registry.offer([put_rows], _COMPUTED + halves, lower_put)
        registry.offer_composites([put_in_groups], suits_groups, lower_put_in_groups)
        registry.offer([combine_rows], _COMPUTED, lower_put)
        registry.offer([last_equal], (int64,), lower_last_equal)

    def load(self, plan: Plan) -> CpuExecutable:
        return CpuExecutable(plan, self._store)

    def fits(self, buffer: Array, dtype: DType, size: int) -> bool:
        return buffer.dtype == dtype.numpy and buffer.size == size and buffer.flags.c_contiguous

    def copy(self, buffer: Array) -> Array:
        result = aligned_empty(buffer.shape, buffer.dtype)
        result[...] = buffer
        return result
