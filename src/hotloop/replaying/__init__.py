"""`jit`: record a function once per signature, and skip its Python afterwards."""

from hotloop.replaying.function import jit

__all__ = ["jit"]
