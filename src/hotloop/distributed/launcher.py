"""What /proc tells of the mpiexec that started this process, or of its daemon on this host."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

_MPICH_SIZE, OPEN_MPI_SIZE = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"
"""The variables that hold the number of ranks on this host."""
_PROGRAMS = {
    "hydra_pmi_proxy": _MPICH_SIZE,
    **dict.fromkeys(["orterun", "orted", "prte", "prted"], OPEN_MPI_SIZE),
}


def process_file(process: int, name: str) -> str:
    """Empty if the process has gone, or is closed to us."""
    try:
        return os.fsdecode(Path(f"/proc/{process}/{name}").read_bytes())
    except OSError:
        return ""


def _status(process: int) -> list[str]:
    """Begins with the state and the parent."""
    return process_file(process, "stat").rpartition(")")[2].split()


def _has_ended(process: int) -> bool:
    return _status(process)[:1] == ["Z"]


def _children(process: int) -> set[int]:
    lists = (
        process_file(process, f"task/{thread.name}/children") for thread in Path(f"/proc/{process}/task").glob("*")
    )
    return {int(child) for each in lists for child in each.split()}


class Launcher(NamedTuple):
    process: int
    program: Path
    lineage: list[int]
    """From this process up to the one that the launcher started, which may be a script that wraps it."""
    local_size: int

    @property
    def is_open_mpi(self) -> bool:
        return _PROGRAMS[self.program.name] == OPEN_MPI_SIZE

    def living_ranks(self) -> set[int] | None:
        """Their processes on this host, if the kernel lists them. A child counts unless it plainly is none."""
        children = _children(self.process)
        return set(filter(self._may_be_a_rank, children)) if self.lineage[-1] in children else None

    def _may_be_a_rank(self, child: int) -> bool:
        # The others are ssh and its like. A process that sets its title overwrites all of its environment.
        environment = process_file(child, "environ")
        is_other = "\0PATH=" in environment and f"{_PROGRAMS[self.program.name]}=" not in environment
        return not is_other and not _has_ended(child)

    def living_hosts(self) -> int | None:
        """Known on the host of MPICH's mpiexec, if that has one child for each host, which ends with its ranks."""
        parent = int(next(iter(_status(self.process)[1:]), 0))
        is_over_ssh = re.search("\0--launcher\0[sr]sh\0", process_file(self.process, "cmdline"))
        if is_over_ssh and process_file(parent, "comm").startswith(("mpiexec", "mpirun")):
            children = _children(parent)
            return sum(not _has_ended(child) for child in children) if self.process in children else None
        return None


@functools.cache
def find_launcher() -> Launcher | None:
    """None under srun, and inside a container that hides the launcher."""
    lineage = [os.getpid()]
    while (status := _status(lineage[-1])) and (parent := int(status[1])):
        with contextlib.suppress(OSError):
            program = Path(f"/proc/{parent}/exe").readlink()
            if program.name in _PROGRAMS:
                size = os.environ.get(_PROGRAMS[program.name])
                return Launcher(parent, program, lineage, int(size)) if size else None
        lineage.append(parent)
    return None


os.register_at_fork(after_in_child=find_launcher.cache_clear)
