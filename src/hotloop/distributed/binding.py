"""Undoes Open MPI's default binding where it leaves cores idle. That binding is meant for ranks of one thread."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from hotloop.distributed.launcher import Launcher, find_launcher, process_file

_BINDS = re.compile(
    r"bind.?to|binding_policy|(cpu|slot).?(set|list)|cpus.?per|persocket|bycore|rank.?file|param_files|^(rf|app|tune|am)$"
)
"""Options and MCA parameters that bind, or that name a file which may."""
_MAPS = re.compile(r"map.?by|mapping_policy")
_PART_OF_A_HOST = re.compile(r"\bpe\b|file|core|thread|cache|socket|package|numa")
"""Mapping by one of these binds to it."""

_as_started = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _arguments(process: int) -> list[str]:
    return process_file(process, "cmdline").split("\0")


def _is_the_command(word: str) -> bool:
    return os.path.basename(word) == os.path.basename(os.environ.get("OMPI_COMMAND", ""))


def _settings(launcher: Launcher) -> Iterator[tuple[str, str]]:
    """Names and values, from the environment, the files of parameters and the command line."""
    for name, value in os.environ.items():
        if name.startswith(("OMPI_MCA_", "PRTE_MCA_")):
            yield name, value
    files = [Path(os.path.expanduser(f"~/.{name}/mca-params.conf")) for name in ("openmpi", "prte")]
    for folder in (launcher.program.parent.parent / "etc", Path("/etc/openmpi"), Path("/etc/prte")):
        files += [folder / "openmpi-mca-params.conf", folder / "prte-mca-params.conf"]
    for file in files:
        with contextlib.suppress(OSError):
            yield from re.findall(r"(?m)^\s*(\w+)\s*=(.*)", file.read_text(errors="replace"))
    words = _arguments(launcher.process)[1:]
    for word, following in zip(words, [*words[1:], ""]):
        if _is_the_command(word):
            break
        if word.startswith("-") or re.fullmatch(r"(hwloc|rmaps|prte|orte|mca)_\w+", word):
            name, _, value = word.lstrip("-").partition("=")
            yield name, value or following


def is_asked_for() -> bool | None:
    """Whether the user chose the job's binding. From version 5 on, that may show on mpiexec's own host alone."""
    launcher = find_launcher()
    if launcher is None or not launcher.is_open_mpi:
        return None
    for name, value in _settings(launcher):
        if _BINDS.search(name) or (_MAPS.search(name) and _PART_OF_A_HOST.search(value.lower())):
            return True
    return None if launcher.program.name == "prted" else False


def release(verdicts: Sequence[bool | None], *, is_final: bool) -> None:
    """`verdicts` are what `is_asked_for` gives on the ranks that have been heard so far."""
    launcher = find_launcher()
    if launcher is None or not launcher.is_open_mpi or any(verdicts):
        return
    try:
        available, *bindings = map(os.sched_getaffinity, [launcher.process, *launcher.lineage])
    except ProcessLookupError:
        return
    # A binding that the program has changed, or a script around it, is theirs.
    is_changed = any(cores != _as_started for cores in bindings)
    if is_changed or len(_as_started) * launcher.local_size >= len(available):
        return
    # A command that has replaced itself with another, as taskset and numactl do, may have bound it.
    if False in verdicts and any(map(_is_the_command, _arguments(launcher.lineage[-1])[:2])):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), available)
    elif is_final and os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0":
        warnings.warn(
            f"this rank is bound to {len(_as_started)} of its host's {len(available)} "
            "cores; unless you chose that, give Open MPI's mpiexec the option --bind-to none",
            RuntimeWarning,
            stacklevel=1,
        )
