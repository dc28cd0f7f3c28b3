"""All that differs between a kernel in CUDA C and the same kernel in OpenCL C.

A kernel is given a table of 64-bit words, and finds its record there: how many groups have work, a base and an offset
for each pointer, and its sizes. Under CUDA a base is an address in the table, so one graph serves any buffers and
sizes, and one launch serves several records. OpenCL has no addresses, so there the bases are arguments.
"""

GROUP_SIZE = 256

_NATIVE_FLOAT64 = """\
#define TO_FLOAT(x) ((float)(x))
#define TO_DOUBLE(x) ((double)(x))
#define COUNT_TO_DOUBLE(x) ((double)(x))
"""

_FLOAT64_AS_BITS = """\
typedef struct { uint64 bits; } float64_bits;
#define double float64_bits
#undef as_double
FUNCTION double from_bits(uint64 bits) { double x; x.bits = bits; return x; }
#define as_double from_bits
FUNCTION float TO_FLOAT(double x) {
    const uint64 size = x.bits << 1 >> 1, digits = (size & 0xfffffffffffffUL) | 1UL << 52;
    const int exponent = (int)(size >> 52) - 896, lost = clamp(30 - exponent, 29, 63);
    const uint rounded = (digits + (1UL << (lost - 1)) - 1 + (digits >> lost & 1)) >> lost;
    const uint finite = ((uint)max(exponent - 1, 0) << 23) + rounded;
    const uint beyond = size > 0x7ffUL << 52 ? 0x7fc00000 : 0x7f800000;
    return as_float((uint)(x.bits >> 63) << 31 | (exponent > 254 ? beyond : finite));
}
FUNCTION uint64 scaled_bits(uint64 count, int exponent) {
    const int top = 63 - (int)clz(count);
    return count ? ((uint64)(top + exponent + 1022) << 52) + (count << (52 - top)) : 0;
}
FUNCTION double TO_DOUBLE(float x) {
    const uint bits = as_uint(x), exponent = bits >> 23 & 255, fraction = bits & 0x7fffff;
    const uint64 size = exponent == 255 ? 0x7ffUL << 52 | (uint64)fraction << 29
        : exponent ? scaled_bits(fraction | 1 << 23, (int)exponent - 150) : scaled_bits(fraction, -149);
    return from_bits((uint64)(bits >> 31) << 63 | size);
}
#define COUNT_TO_DOUBLE(x) from_bits(scaled_bits(x, 0))
"""
"""Such a `double` can be moved and converted. Any arithmetic on it fails to compile, so none is silently coarse."""

CUDA = f"""\
{_NATIVE_FLOAT64}\
typedef long long int64;
typedef unsigned long long uint64;
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define FUNCTION static __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__({GROUP_SIZE}) \\
    NAME(const int64* __restrict__ table, int record_start, int record_stride)
#define RECORD (table + record_start + record_stride * blockIdx.y)
#define BASE(n) ((char*)table[record[1 + 2 * n]])
#define THREAD ((int)threadIdx.x)
#define GROUP ((int64)blockIdx.x)
#define BARRIER __syncthreads()
#define WARP 32
#define SHUFFLE(x, distance) __shfl_xor_sync(0xffffffffu, x, distance)
#define as_float __int_as_float
#define as_int __float_as_int
#define as_double __longlong_as_double
#define as_long __double_as_longlong
FUNCTION float from_half(unsigned short x) {{ float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }}
FUNCTION unsigned short to_half(float x) {{
    unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}}
"""

_OPENCL = f"""\
#pragma OPENCL FP_CONTRACT OFF
typedef long int64;
typedef unsigned long uint64;
#define GLOBAL __global
#define SHARED __local
#define FUNCTION static inline
#define KERNEL(...) __kernel __attribute__((reqd_work_group_size({GROUP_SIZE}, 1, 1))) void \\
    NAME(__global const int64* table, int record_start, __VA_ARGS__)
#define RECORD (table + record_start)
#define BASE(n) base##n
#define THREAD ((int)get_local_id(0))
#define GROUP ((int64)get_group_id(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define WARP 1
#define SHUFFLE(x, distance) (x)
FUNCTION float from_half(ushort x) {{ return vload_half(0, (const half*)&x); }}
FUNCTION ushort to_half(float x) {{ ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }}
"""

OPENCL = f"#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n{_OPENCL}{_NATIVE_FLOAT64}"
OPENCL_WITHOUT_FLOAT64 = _OPENCL + _FLOAT64_AS_BITS
