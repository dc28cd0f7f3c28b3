"""The processes of a job, as arrays pass between them: this one alone, unless a launcher has started others."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from hotloop.backends.reference.kernels import Array
from hotloop.locks import Lock

T = TypeVar("T")

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""Of Open MPI, MPICH and its kin, and srun. The last comes last because mpiexec may itself use srun, once per host."""
_SIZELESS_VARIABLES = ("PMIX_RANK", "PMI_ID", "PMI_RANK")
_PARENT_VARIABLE = "HOTLOOP_PARENT_RANK"
"""A rank's children inherit the launcher's variables, and would break the job if they joined it too."""

_world: World | None = None
_lock, _is_joining = Lock(), False


class World:
    """A process that is connected to no other. Arrays are contiguous, and are sent only inside `meeting`."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def meeting(self, purpose: Sequence[str]) -> AbstractContextManager[None]:
        """Wait for all ranks. If they have come for different purposes, all of them raise."""
        if self.size > 1:
            raise RuntimeError(f"{purpose[0]}: only a rank can take part, not a process that rank {self.rank} started")
        return contextlib.nullcontext()

    def add_up(self, array: Array) -> None:
        """Replace the elements with their sums over the ranks."""

    def copy_from(self, source: int, array: Array) -> None:
        """Replace the elements with those of one rank, whose own are only read."""

    def gather(self, item: T) -> list[T]:
        """A small Python object from each rank."""
        return [item]


def _start_mpi(evidence: str) -> World:
    from hotloop.distributed import absence, library

    library.load(evidence)
    from hotloop.distributed.mpi import MpiWorld

    with absence.watching_for_absence():
        library.start()
        return MpiWorld()


def _join() -> World:
    if parent := os.environ.get(_PARENT_VARIABLE):
        return World(*map(int, parent.split("/")))
    name = next((name for name in (*_SIZE_VARIABLES, *_SIZELESS_VARIABLES) if os.environ.get(name)), None)
    is_alone = name is None or (name in _SIZE_VARIABLES and os.environ[name] == "1")
    # Scripts often copy MPI's size to WORLD_SIZE, but only torchrun sets the other variable, even under srun.
    size = os.environ.get("WORLD_SIZE", "").strip()
    if size.isdecimal() and int(size) > 1 and (is_alone or "TORCHELASTIC_RUN_ID" in os.environ):
        raise RuntimeError(
            f"WORLD_SIZE is {size}, as torchrun sets it, but Hotloop's ranks meet through MPI, and each of these would "
            f"train alone; start the job with: mpiexec -n {size} python your_program.py"
        )
    if name is None or is_alone:
        return World()
    evidence = f"a launcher started this process ({name}={os.environ[name]})"
    joined = _start_mpi(evidence)
    is_stray = int(os.environ[name]) != joined.size if name in _SIZE_VARIABLES else int(os.environ[name]) >= joined.size
    if is_stray:
        raise RuntimeError(
            f"{evidence}, but MPI finds a world of size {joined.size}; "
            "use the mpiexec of the MPI library that mpi4py loads, or give srun its --mpi option"
        )
    os.environ[_PARENT_VARIABLE] = f"{joined.rank}/{joined.size}"
    os.register_at_fork(after_in_child=_forget_the_parents_world)
    return joined


def world() -> World:
    """The first call joins the job, and waits for the other ranks to do so."""
    global _world, _is_joining
    if _world is None:
        with _lock:
            if _is_joining:
                raise RuntimeError("a signal handler cannot use hl.distributed while its rank is joining the job")
            try:
                _is_joining = True
                _world = _world or _join()
            finally:
                _is_joining = False
    return _world


def _forget_the_parents_world() -> None:
    global _world
    _world = None


def _announce_absence() -> None:
    if _world is None:
        from hotloop.distributed.absence import announce_absence

        announce_absence()


def _prepare_to_join() -> None:
    """What cannot wait for the first call: the program may compute, import mpi4py or exit before it."""
    from hotloop.distributed import binding, library

    library.prefer_the_launchers_library()
    binding.release([binding.is_asked_for()], is_final=os.environ.get("OMPI_COMM_WORLD_SIZE") == "1")
    atexit.register(_announce_absence)


# Only the launchers of MPICH and Open MPI set these. Other programs are spared the imports.
if ("MPI_LOCALNRANKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ) and _PARENT_VARIABLE not in os.environ:
    _prepare_to_join()
