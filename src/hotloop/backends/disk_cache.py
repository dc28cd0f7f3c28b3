"""Compiled kernels, kept between processes. Any trouble with an entry, or with the folder, is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TRIM_ONE_IN = 64


def folder() -> Path:
    return Path(os.environ.get("HOTLOOP_CACHE_DIR") or platformdirs.user_cache_dir("hotloop")) / "kernels"


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that we will run, so nobody else may have been able to write it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def load(key: str) -> bytes | None:
    with contextlib.suppress(OSError), open(folder() / (key + _SUFFIX), "rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                return code
    return None


def save(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        directory = folder()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, directory / (key + _SUFFIX))
        except OSError:
            os.unlink(partial)
        # Listing a full cache takes longer than compiling a kernel, so only some keys pay for it.
        if int(key[:4], 16) % _TRIM_ONE_IN == 0:
            trim(MOST_BYTES)


def trim(most_bytes: int) -> None:
    """Delete the oldest entries until the rest fit."""
    entries = [(entry.stat(), entry) for entry in folder().glob("*" + _SUFFIX)]
    total = 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > most_bytes:
            entry.unlink(missing_ok=True)
