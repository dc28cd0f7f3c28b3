"""The world on MPI.

MPI hangs or mixes up data when ranks make different calls. So every exchange opens with one and the same call, which
compares the ranks' purposes, and leaving the job is a purpose like any other.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence

import numpy as np
from mpi4py import MPI

from hotloop.backends.cpu import cores, pool
from hotloop.backends.reference.kernels import Array
from hotloop.distributed import binding
from hotloop.distributed.failure import end_job, end_job_on_error
from hotloop.distributed.world import T, World
from hotloop.locks import Lock

_MOST_PER_MESSAGE = 1 << 27
"""Before MPI 4, a count has 32 bits."""
_EAGER_SECONDS, _NAP_SECONDS = 0.05, 0.001
"""MPI's own waits spin, which would take a core from a rank that is still at work."""
_LEAVING = ("the end of its program",)


def _messages(flat: Array) -> list[Array]:
    return [flat[start : start + _MOST_PER_MESSAGE] for start in range(0, flat.size, _MOST_PER_MESSAGE)]


def _abort() -> None:
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(1)


def _disagreement(purposes: list[Sequence[str]]) -> str:
    other = next(rank for rank, purpose in enumerate(purposes) if purpose != purposes[0])
    pairs = itertools.zip_longest(purposes[0], purposes[other], fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    if ours is purposes[0][0]:
        return f"the ranks are out of step: rank 0 is at {ours}, and rank {other} at {theirs}"
    return f"the ranks differ in {purposes[0][0]}: rank 0 has {ours}, and rank {other} has {theirs}"


class MpiWorld(World):
    def __init__(self) -> None:
        # A communicator of our own keeps our messages apart from any that the user sends.
        self._ranks = MPI.COMM_WORLD.Dup()
        super().__init__(self._ranks.Get_rank(), self._ranks.Get_size())
        self._process, self._lock = os.getpid(), Lock()
        self._digests = np.zeros(2, np.int64)
        self._is_midway = False
        end_job_on_error(f"rank {self.rank}", _abort)
        atexit.register(self._leave)

        binding.release(self.gather(binding.is_asked_for()), is_final=True)
        host = MPI.Intracomm(self._ranks.Split_type(MPI.COMM_TYPE_SHARED))
        allowances = host.allgather(cores.allowance())
        del allowances[host.Get_rank()]
        host.Free()
        pool.share_cores(allowances)

    def _compare(self, purpose: Sequence[str]) -> str | None:
        """How the ranks' purposes differ, if they do."""
        digest = int.from_bytes(hashlib.blake2b("\n".join(purpose).encode(), digest_size=7).digest())
        self._digests[:] = digest, -digest
        request, start = self._ranks.Iallreduce(MPI.IN_PLACE, self._digests, MPI.MAX), time.monotonic()
        while not request.Test():
            if time.monotonic() - start < _EAGER_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)
        return None if self._digests[0] == -self._digests[1] else _disagreement(self.gather(tuple(purpose)))

    @contextlib.contextmanager
    def meeting(self, purpose: Sequence[str]) -> Iterator[None]:
        with self._lock:
            if self._is_midway:
                raise RuntimeError(f"{purpose[0]}: an earlier exchange was interrupted, so the job cannot go on")
            # An exception leaves this set, since there is no telling how far the other ranks have got.
            self._is_midway = True
            if disagreement := self._compare(purpose):
                self._is_midway = False
                raise RuntimeError(disagreement)
            yield
            self._is_midway = False

    def add_up(self, array: Array) -> None:
        for message in _messages(array.reshape(-1)):
            self._ranks.Allreduce(MPI.IN_PLACE, message, MPI.SUM)

    def copy_from(self, source: int, array: Array) -> None:
        for message in _messages(array.reshape(-1).view(np.uint8)):
            self._ranks.Bcast(message, source)

    def gather(self, item: T) -> list[T]:
        return self._ranks.allgather(item)

    def _leave(self) -> None:
        """Stay until all are leaving, so that a rank which still expects this one raises and does not wait."""
        if os.getpid() != self._process or MPI.Is_finalized():
            return
        if self._is_midway:
            end_job(f"rank {self.rank} left in the middle of an exchange", _abort)
        while self._compare(_LEAVING):
            pass
