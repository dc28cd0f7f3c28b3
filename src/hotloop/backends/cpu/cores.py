"""How many cores this process may use, given its affinity, its control groups' quotas, and who shares them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS = Path("/proc/self")
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""By the type of the file system. Together they hold a quota and its period."""

Quotas = dict[tuple[int, int], int]
"""In whole cores, by a group's device and inode, which are the same in every namespace."""


class Allowance(NamedTuple):
    cores: set[int]
    quotas: Quotas


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).removesuffix("\n").split("\n")
    except OSError:
        return []


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)


def _folder(group: PurePosixPath, root: PurePosixPath, mount: Path) -> Path | None:
    """Where a group lies in a mount of the group `root`. Both are named from the top of our cgroup namespace."""
    if group.is_relative_to(root):
        below = group.relative_to(root)
        return None if ".." in below.parts else mount / below
    if set(root.parts[1:]) != {".."}:
        return None
    # The mount is from outside the namespace, which hides the names of the groups in between.
    folders = (top.joinpath(*group.parts[1:]) for top in mount.glob("*/" * len(root.parts[1:])))
    return next((folder for folder in folders if str(os.getpid()) in _lines(folder / "cgroup.procs")), None)


def _groups() -> Iterator[tuple[str, Path]]:
    """The type and the folder of each group that can limit our processor time, as far up as mounts show them."""
    own = {}
    for line in _lines(_PROCESS / "cgroup"):
        if (found := re.fullmatch(r"\d+:([^:]*):(.*)", line)) and (not found[1] or "cpu" in found[1].split(",")):
            own["cgroup" if found[1] else "cgroup2"] = PurePosixPath(found[2])
    for line in _lines(_PROCESS / "mountinfo"):
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "cpu" in options):
            mount = Path(_unescaped(fields[4]))
            if folder := _folder(own[kind], PurePosixPath(_unescaped(fields[3])), mount):
                yield from ((kind, group) for group in (folder, *folder.parents) if group.is_relative_to(mount))


@functools.cache
def _quotas() -> Quotas:
    quotas = {}
    for kind, folder in _groups():
        # A group with no quota has no such file, or has "max" or -1 in it.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in _QUOTA_FILES[kind] for word in (folder / name).read_text().split())
            if quota > 0:
                status = folder.stat()
                quotas[status.st_dev, status.st_ino] = math.ceil(quota / period)
    return quotas


def allowance() -> Allowance:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return Allowance(cores, _quotas())


def fair_share(own: Allowance, neighbours: Sequence[Allowance]) -> int:
    """Each core and each quota is divided equally among the processes that have it."""
    users = Counter(thing for each in (own, *neighbours) for thing in (*each.cores, *each.quotas))
    shares = [sum(1 / users[core] for core in own.cores), *(quota / users[key] for key, quota in own.quotas.items())]
    # Three thirds may add up to a hair under one.
    return max(1, int(min(shares) + 1e-6))
