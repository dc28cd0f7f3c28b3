"""Compiles CUDA C to machine code. It needs no GPU."""

from __future__ import annotations

from cuda.bindings import nvrtc

from hotloop.backends import disk_cache
from hotloop.backends.gpu.prelude import CUDA
from hotloop.backends.gpu.source import KernelText, program
from hotloop.version import VERSION


def _dotted(architecture: int) -> str:
    return f"{architecture // 10}.{architecture % 10}"


class Nvrtc:
    """`architecture` is a compute capability, such as 90 for 9.0."""

    def __init__(self, architecture: int) -> None:
        try:
            version, known = nvrtc.nvrtcVersion()[1:], nvrtc.nvrtcGetSupportedArchs()[1]
        except RuntimeError as error:
            raise RuntimeError("NVRTC was not found; install the extra hotloop[cuda]") from error
        if architecture < min(known):
            raise RuntimeError(
                f"its compute capability is {_dotted(architecture)}, and CUDA {version[0]} needs "
                f"{_dotted(min(known))} or later; use the device 'opencl' for this card"
            )
        # A card that is newer than NVRTC gets the PTX of an earlier one, which its driver compiles.
        self._is_known = architecture in known
        target = f"sm_{architecture}" if self._is_known else f"compute_{max(x for x in known if x < architecture)}"
        # Multiply-adds are fused only where the source says so, and the cache is our own.
        self._options = [f"--gpu-architecture={target}".encode(), b"--fmad=false", b"--no-cache", b"-w"]
        self._identity = repr((version, self._options))

    def machine_code(self, text: KernelText) -> tuple[bytes, bool]:
        """Also says whether it came from the disk cache."""
        source = program(CUDA, [text])
        key = disk_cache.key_for(source, VERSION, self._identity)
        code = disk_cache.load(key)
        if code is not None:
            return code, True
        code = self._compile(source)
        disk_cache.save(key, code)
        return code, False

    def _compile(self, source: str) -> bytes:
        _, handle = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(self._options), self._options)
            if status:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
                nvrtc.nvrtcGetProgramLog(handle, log)
                raise RuntimeError(f"NVRTC failed with {status.name}: {log.decode(errors='replace')}")
            code = bytearray((nvrtc.nvrtcGetCUBINSize if self._is_known else nvrtc.nvrtcGetPTXSize)(handle)[1])
            (nvrtc.nvrtcGetCUBIN if self._is_known else nvrtc.nvrtcGetPTX)(handle, code)
        finally:
            nvrtc.nvrtcDestroyProgram(handle)
        return bytes(code)
