"""Loads the MPI library that suits the launcher, and starts it."""

from __future__ import annotations

import ctypes
import os
import sys

from hotloop.distributed.launcher import OPEN_MPI_SIZE, find_launcher


def prefer_the_launchers_library() -> None:
    """mpi4py would take the first that it finds, and it finds the mpich wheel's before Open MPI's."""
    if OPEN_MPI_SIZE not in os.environ or "MPI4PY_LIBMPI" in os.environ:
        return
    folders = [os.environ["OMPI_LIBDIR_LOC"]] if "OMPI_LIBDIR_LOC" in os.environ else []
    if launcher := find_launcher():
        folders += [str(launcher.program.parent.parent / name) for name in ("lib", "lib64")]
    # An empty folder is the system's search path. The last two are where mpi4py looks if it is told nothing.
    places = [*(os.path.join(folder, "libmpi.so.40") for folder in [*folders, ""]), f"{sys.prefix}/lib", ""]
    os.environ["MPI4PY_LIBMPI"] = os.pathsep.join(places)


def load(evidence: str) -> None:
    """Import `mpi4py.MPI`, without starting MPI. `evidence` says why there should be one."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=mpi4py.rc.finalize is not False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(f"{evidence}, but MPI cannot be loaded; pip install 'hotloop[mpi]'\n{error}") from error
    # MPICH speaks PMIx only if it was configured to, and otherwise aborts as it starts.
    version = MPI.Get_library_version()
    needs_pmix = "PMIX_NAMESPACE" in os.environ and "PMI_SIZE" not in os.environ
    if needs_pmix and version.startswith("MPICH") and "pmix" not in version and not MPI.Is_initialized():
        raise RuntimeError(
            f"{evidence} through PMIx, which the MPICH that mpi4py has loaded does not speak; set MPI4PY_LIBMPI to the "
            "path of the launcher's own libmpi.so, or start the job with MPICH's mpiexec or with srun --mpi=pmi2"
        )


def start() -> None:
    """It waits for all ranks. mpi4py's own call would hold the GIL meanwhile, so that no thread could watch them."""
    from mpi4py import MPI, rc

    if MPI.Is_initialized():
        return
    level = getattr(MPI, f"THREAD_{rc.thread_level.upper()}") if rc.threads else MPI.THREAD_SINGLE
    if code := ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI could not start: error {code}")
    if rc.errors == "exception":
        for ranks in (MPI.COMM_SELF, MPI.COMM_WORLD):
            ranks.Set_errhandler(MPI.ERRORS_RETURN)
