"""The pool's default size, under affinities and the quotas of control groups."""

import os

import pytest

import hotloop as hl
from hotloop.backends.cpu import cores, pool
from hotloop.backends.cpu.cores import Allowance


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 64 cores, and the process's groups, the mounts as (type, options, root, folder), and the files given."""

    def make(groups, mounts, files):
        lines = ["21 1 8:1 / / rw - ext4 /dev/\udcff rw"]
        for kind, options, root, folder in mounts:
            root, folder = (str(path).replace(" ", r"\040") for path in (root, tmp_path / folder))
            lines.append(f"30 21 0:26 {root} {folder} rw,nosuid shared:4 - {kind} cgroup {options}")
        for name, text in {"self/cgroup": groups, "self/mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{text}\n"))

    monkeypatch.setattr(cores, "_PROCESS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(pool, "_size", None)
    monkeypatch.delenv("HOTLOOP_NUM_THREADS", raising=False)
    cores._quotas.cache_clear()
    yield make
    cores._quotas.cache_clear()


def v2(root="/"):
    return [("cgroup2", "rw,nsdelegate", root, "fs")]


def v1(root="/"):
    return [("cgroup", "rw,cpuset", root, "cpuset"), ("cgroup", "rw,cpu,cpuacct", root, "fs")]


def quota2(folder, count):
    return {f"{folder}/cpu.max": f"{int(count * 50000) if count else 'max'} 50000"}


def quota1(folder, count):
    return {f"{folder}/cpu.cfs_quota_us": int(count * 50000) if count else -1, f"{folder}/cpu.cfs_period_us": 50000}


MACHINES = {
    "no groups": ("", [], {}, 64),
    "nothing mounted": ("0::/a", [], quota2("fs/a", 2), 64),
    "v2, no quota": ("0::/a", v2(), quota2("fs/a", None), 64),
    "v2, more than the cores": ("0::/a", v2(), quota2("fs/a", 100), 64),
    "v2, a namespace": ("0::/", v2(), quota2("fs", 4), 4),
    "v2, part of a core": ("0::/", v2(), quota2("fs", 0.1), 1),
    "v2, rounded up": ("0::/", v2(), quota2("fs", 2.5), 3),
    "v2, nested in a namespace": ("0::/a/b", v2(), quota2("fs", 3) | quota2("fs/a/b", 8), 3),
    "v2, our own is tightest": ("0::/a/b", v2(), quota2("fs/a", 6) | quota2("fs/a/b", 2), 2),
    "v2, an ancestor's is tightest": ("0::/a/b/c", v2(), quota2("fs/a", 5) | quota2("fs/a/b", None), 5),
    "v2, others' quotas": ("0::/a", v2(), quota2("fs/b", 1) | quota2("fs/a/c", 1) | quota2(".", 1), 64),
    "v2, a mount of a part": ("0::/pod/a", v2("/pod"), quota2("fs/a", 7), 7),
    "v2, a mount of another part": ("0::/pod2", v2("/pod"), quota2("fs", 7), 64),
    "v2, moved out of the namespace": ("0::/../b", v2(), quota2("fs", 7) | quota2("b", 7), 64),
    "v2, a mount from outside the namespace": (
        "0::/c",
        v2("/../.."),
        {"fs/a/b/c/cgroup.procs": f"0\n{os.getpid()}", "fs/a/a/c/cgroup.procs": 0}
        | quota2("fs/a/b", 9)
        | quota2("fs/a/a", 1),
        9,
    ),
    "v2, odd names": ("0::/a b/c:d", [("cgroup2", "rw", "/a b", "f s")], quota2("f s/c:d", 2), 2),
    "v1, no quota": ("3:cpu,cpuacct:/a", v1(), quota1("fs", None) | quota1("fs/a", None), 64),
    "v1, a namespace": ("3:cpu,cpuacct:/", v1(), quota1("fs", 4), 4),
    "v1, a container": ("3:cpu,cpuacct:/docker/f00", v1("/docker/f00"), quota1("fs", 1.5), 2),
    "v1, nested": ("3:cpu,cpuacct:/a/b\n2:cpuset:/c", v1(), quota1("fs/a", 3) | quota1("fs/c", 1), 3),
    "both versions": ("1:cpu:/a\n0::/b", [("cgroup", "rw,cpu", "/", "cpu"), *v2()], quota1("cpu/a", 6), 6),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_quota_counts(name, machine):
    *description, threads = MACHINES[name]
    machine(*description)
    assert hl.get_num_threads() == threads


def test_a_system_without_proc_has_no_quota(machine):
    assert hl.get_num_threads() == 64


def test_the_files_are_read_once_and_a_setting_overrides_them(machine, monkeypatch):
    machine("0::/", v2(), quota2("fs", 4))
    assert hl.get_num_threads() == 4
    machine("0::/", v2(), quota2("fs", 2))
    assert hl.get_num_threads() == 4
    monkeypatch.setenv("HOTLOOP_NUM_THREADS", "7")
    assert hl.get_num_threads() == 7


@pytest.mark.parametrize(
    ("everyones", "threads"),
    [
        ([(range(8), {})], 8),
        ([(range(8), {})] * 2, 4),
        ([(range(18), {})] * 3, 6),
        ([(range(2), {})] * 4, 1),
        ([(range(4), {}), (range(4, 8), {})], 4),
        ([(range(8), {"job": 4})] * 2, 2),
        ([(range(64), {"job": 16, "first": 4}), (range(64), {"job": 16, "second": 4})], 4),
        ([(range(64), {"job": 6, "first": 4}), (range(64), {"job": 6, "second": 4})], 3),
    ],
)
def test_a_ranks_share(everyones, threads):
    own, *neighbours = (Allowance(set(allowed), quotas) for allowed, quotas in everyones)
    assert cores.fair_share(own, neighbours) == threads
