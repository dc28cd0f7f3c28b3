"""Whatever happens to the disk cache, a program gives the same bits."""

import errno
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from tiers import assert_same, forget_traces, whole_numbers

import hotloop as hl
from hotloop.backends import disk_cache
from hotloop.backends.cpu import kernels, llvm
from hotloop.backends.cpu.target import Target
from hotloop.runtime import devices

X = whole_numbers((9, 21))


@pytest.fixture
def start_afresh(tmp_path, monkeypatch):
    """Runs a program with no kernel in memory, as a new process would. Gives how many it compiled and loaded."""
    hl.sync()
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path))

    def run():
        forget_traces()
        monkeypatch.setattr(devices.backend("cpu")._store, "_libraries", {})
        before = hl.stats()
        with hl.mode("compile"):
            assert_same(hl.cumulative_sum(hl.asarray(X) + 1, axis=1).max(1), np.cumsum(X + 1, 1).max(1))
        after = hl.stats()
        return after.kernels_compiled - before.kernels_compiled, after.kernels_loaded - before.kernels_loaded

    # The pool's own kernel is loaded once in a process, so it must not be among a test's files.
    run()
    shutil.rmtree(disk_cache.folder())
    return run


def files():
    return [Path(entry.path) for entry in disk_cache.entries()]


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


SPOILERS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed by a power cut": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "altered": flip_a_bit,
    "writable by others": lambda path: path.chmod(0o666),
    "deleted": lambda path: shutil.rmtree(disk_cache.folder(), ignore_errors=True),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_spoilt_entries_are_compiled_again_and_mended(start_afresh, name):
    count, _ = start_afresh()
    assert count == len(files()) > 1
    for path in files():
        SPOILERS[name](path)
    assert [start_afresh(), start_afresh()] == [(count, 0), (0, count)]


def test_entries_that_changed_places(start_afresh):
    count, _ = start_afresh()
    paths = files()
    for path, contents in zip(paths[1:] + paths[:1], [path.read_bytes() for path in paths]):
        path.write_bytes(contents)
    assert start_afresh() == (count, 0)


@pytest.mark.parametrize("module", [kernels, llvm], ids=["Hotloop", "LLVM"])
def test_entries_of_another_version_are_left_alone(start_afresh, module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "VERSION", "0.0.0")
        count, _ = start_afresh()
    assert (start_afresh(), len(files())) == ((count, 0), 2 * count)


def test_entries_of_another_processor_are_left_alone(start_afresh):
    host = llvm.host_target()
    with pytest.MonkeyPatch.context() as patch:
        # The same vectors and so the same IR, as between two models of one family.
        other = Target(host.triple, "x86-64" if host.is_x86 else "cortex-a53", host.features)
        patch.setattr(devices.backend("cpu")._store, "target", other)
        count, _ = start_afresh()
    assert (start_afresh(), len(files())) == ((count, 0), 2 * count)


def test_a_read_only_cache_serves_what_it_has(start_afresh):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    count, _ = start_afresh()
    files()[0].unlink()
    # Permissions would not stop a test that runs as root.
    with pytest.MonkeyPatch.context() as patch:
        for function in ("os.mkdir", "os.utime", "os.replace", "os.unlink", "tempfile.mkstemp"):
            patch.setattr(function, refuse)
        assert [start_afresh(), start_afresh()] == [(1, count - 1)] * 2


def test_a_full_disk_is_left_with_no_part_of_an_entry(start_afresh):
    # A full disk sends no signal. Python ignores this one, but PoCL takes it over once it has compiled anything.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        count, _ = start_afresh()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files()
    assert start_afresh() == (count, 0)


def test_a_cache_too_small_for_any_kernel(start_afresh, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 1000)
    assert start_afresh() == start_afresh()
    assert not files()


def test_a_cache_that_keeps_being_deleted(start_afresh):
    done = threading.Event()

    def delete():
        while not done.wait(0.001):
            shutil.rmtree(disk_cache.folder(), ignore_errors=True)

    deleter = threading.Thread(target=delete)
    deleter.start()
    try:
        assert len({sum(start_afresh()) for _ in range(5)}) == 1
    finally:
        done.set()
        deleter.join()
