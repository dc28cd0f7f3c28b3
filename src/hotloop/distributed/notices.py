"""Names that ranks publish for each other through the launcher, which works before MPI has started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections.abc import Iterator

from hotloop.distributed.launcher import Launcher, process_file

_PMIX_TRUE = struct.pack("H6x?", 1, True)
_ONE, _NONE = ctypes.c_size_t(1), ctypes.c_size_t(0)


class Pmi:
    """MPICH's launcher, by version 1 of its wire protocol. Failures are `OSError`s."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    @contextlib.contextmanager
    def _wire(self) -> Iterator[socket.socket]:
        if "PMI_FD" not in os.environ:
            raise OSError("the launcher has left no socket")
        wire = socket.socket(fileno=int(os.environ["PMI_FD"]))
        try:
            # The number may have been closed and reused.
            peer, _, _ = struct.unpack("3i", wire.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if peer != self._launcher.process:
                raise OSError("the launcher's socket has been closed")
            # A default timeout would have made it non-blocking, for MPI too.
            wire.setblocking(True)
            yield wire
        finally:
            wire.detach()

    def _ask(self, command: str) -> dict[str, str]:
        with self._wire() as wire, wire.makefile() as answers:
            wire.sendall(f"cmd={command}\n".encode())
            return dict(re.findall(r"(\w+)=(\S+)", answers.readline()))

    def _job(self) -> str:
        return self._ask("get_my_kvsname").get("kvsname", "")

    def _service(self, name: str) -> str:
        """Several jobs may share a name server."""
        return f"service={name}-{self._job()}"

    def host_count(self) -> int:
        """The mapping's triples are a first host, a number of hosts and the ranks on each. Some may be left over."""
        mapping = self._ask(f"get kvsname={self._job()} key=PMI_process_mapping").get("value", "")
        places: list[int] = []
        for triple in re.findall(r"\((\d+),(\d+),(\d+)\)", mapping):
            first, hosts, ranks = map(int, triple)
            places += [first + n // ranks for n in range(hosts * ranks)]
        return len(set(places[: int(os.environ.get("PMI_SIZE", 0))]))

    def open(self) -> None:
        self._ask("init pmi_version=1 pmi_subversion=1")

    def publish(self, name: str) -> None:
        self._ask(f"publish_name {self._service(name)} port=yes")

    def has(self, name: str) -> bool:
        return self._ask(f"lookup_name {self._service(name)}").get("port") == "yes"

    def close(self) -> None:
        """For good: MPI cannot start afterwards."""
        self._ask("finalize")

    def abort(self) -> None:
        with self._wire() as wire:
            wire.sendall(b"cmd=abort exitcode=1\n")


class Pmix:
    """Open MPI's launcher, through the PMIx library that it runs on itself. Failures are `OSError`s."""

    def __init__(self, launcher: Launcher) -> None:
        found = re.search(r"/.*/libpmix\.so.*", process_file(launcher.process, "maps"))
        if not found:
            raise OSError("the launcher has its PMIx built in")
        self._library = ctypes.CDLL(found[0])

    def _key(self, name: str) -> bytes:
        return f"{name}-{os.environ.get('PMIX_NAMESPACE')}".encode()

    def open(self) -> None:
        if code := self._library.PMIx_Init(ctypes.create_string_buffer(260), None, _NONE):
            raise OSError(f"PMIx could not start: error {code}")

    def publish(self, name: str) -> None:
        # A pmix_info_t: the key, flags, and a value.
        self._library.PMIx_Publish(
            ctypes.create_string_buffer(struct.pack("512s8x64s", self._key(name), _PMIX_TRUE)), _ONE
        )

    def has(self, name: str) -> bool:
        # A pmix_pdata_t: the publisher, the key, and a value.
        entry = ctypes.create_string_buffer(struct.pack("260x512s68x", self._key(name)))
        return not self._library.PMIx_Lookup(entry, _ONE, None, _NONE)

    def close(self) -> None:
        """For good: MPI cannot start afterwards."""
        self._library.PMIx_Finalize(None, _NONE)
