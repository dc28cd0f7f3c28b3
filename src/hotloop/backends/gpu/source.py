"""The builder that every GPU kernel is written through."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotloop.ir.dtypes import DType

_TYPES = """\
typedef int int32;
typedef unsigned int uint32;
typedef unsigned char boolean;
typedef unsigned short float16_bits, bfloat16_bits;
typedef struct { float real, imag; } complex64;
typedef struct { double real, imag; } complex128;
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
"""
_NAMES = {
    "bool": "boolean",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
}
"""In OpenCL, `int8` and its like are vectors."""


def type_name(dtype: DType) -> str:
    return f"{dtype.name}_bits" if dtype.is_half else _NAMES.get(dtype.name, dtype.name)


class KernelText(NamedTuple):
    functions: tuple[str, ...]
    kernel: str


def program(prelude: str, texts: Sequence[KernelText]) -> str:
    """The kernels are named run0, run1..."""
    functions = dict.fromkeys(function for text in texts for function in text.functions)
    kernels = [f"#define NAME run{number}\n{text.kernel}\n#undef NAME\n" for number, text in enumerate(texts)]
    return "\n".join([prelude, _TYPES, *functions, *kernels])


class Source:
    """One kernel, in the C that both preludes accept."""

    def __init__(self, pointer_count: int) -> None:
        self._pointer_count = pointer_count
        self._functions: dict[str, str] = {}
        self._shared: dict[str, None] = {}
        self._macros: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    def line(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def unrolled(self, index: str, count: int) -> contextlib.AbstractContextManager[None]:
        """Arrays that are indexed only in such loops stay in registers."""
        self.line("#pragma unroll")
        return self.block(f"for (int {index} = 0; {index} < {count}; ++{index})")

    def function(self, name: str, result: DType, operands: Sequence[DType], body: str) -> str:
        """Define a function of `a`, `b` and `c`, once."""
        parameters = ", ".join(f"{type_name(dtype)} {letter}" for dtype, letter in zip(operands, "abc"))
        self._functions.setdefault(name, f"FUNCTION {type_name(result)} {name}({parameters}) {{ {body} }}")
        return name

    def macro(self, name: str, expression: str) -> None:
        """Define an expression of `x` that may use the kernel's variables."""
        self._macros.append(name)
        self.line(f"#define {name}(x) ({expression})")

    def shared(self, name: str, dtype: DType, length: int) -> str:
        """An array that the threads of a group share."""
        self._shared[f"    SHARED {type_name(dtype)} {name}[{length}];"] = None
        return name

    def pointer(self, name: str, position: int, dtype: DType) -> None:
        type = f"GLOBAL {type_name(dtype)}*"
        self.line(f"{type} {name} = ({type})(BASE({position}) + record[{2 + 2 * position}]);")

    def size(self, position: int) -> str:
        return f"record[{1 + 2 * self._pointer_count + position}]"

    def sizes(self, names: Sequence[str], first: int = 0) -> None:
        self.line(*(f"const int64 {name} = {self.size(position)};" for position, name in enumerate(names, first)))

    def text(self) -> KernelText:
        bases = ", ".join(f"GLOBAL char* base{position}" for position in range(self._pointer_count))
        head = ["    GLOBAL const int64* record = RECORD;", "    if (GROUP >= record[0]) return;"]
        # Without a last barrier, PoCL's optimiser may send all threads the first one's way at a bounds check.
        body = [*self._shared, *head, *self._lines, *["    BARRIER;"] * bool(self._shared)]
        lines = [f"KERNEL({bases}) {{", *body, "}", *map("#undef {}".format, self._macros)]
        return KernelText(tuple(self._functions.values()), "\n".join(lines))
