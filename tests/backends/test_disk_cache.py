"""Kernels outlive their process, and a cache in any state gives right results."""

import stat

import pytest
from counting import output_of, run_python, start_python

from hotloop.backends import disk_cache

PROGRAM = """
    with hl.mode("compile"):
        x = hl.asarray(np.full((40, 30), 2, np.float32))
        assert ((x @ x.T).sum(1) + 1).tolist() == [4801] * 40
    print(hl.stats().kernels_compiled, hl.stats().kernels_loaded)
"""


def test_a_second_process_loads_its_kernels_from_disk(tmp_path):
    compiled, loaded = run_python(PROGRAM, HOTLOOP_CACHE_DIR=tmp_path)
    assert (int(compiled) > 0, loaded) == (True, "0")
    assert run_python(PROGRAM, HOTLOOP_CACHE_DIR=tmp_path) == ["0", compiled]


def test_eight_processes_fill_one_cache(tmp_path):
    for process in [start_python(PROGRAM, HOTLOOP_CACHE_DIR=tmp_path) for _ in range(8)]:
        output_of(process)
    assert run_python(PROGRAM, HOTLOOP_CACHE_DIR=tmp_path)[0] == "0"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(PROGRAM, HOTLOOP_CACHE_DIR=tmp_path / "file")[1] == "0"


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path))
    disk_cache.save(disk_cache.key_for("a"), b"code" * 100)
    assert disk_cache.load(disk_cache.key_for("a")) == b"code" * 100
    (path,) = disk_cache.folder().iterdir()
    return path


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"evil", 1)),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
        lambda path: path.unlink(),
    ],
)
def test_a_spoilt_entry_is_a_miss(entry, spoil):
    spoil(entry)
    assert disk_cache.load(disk_cache.key_for("a")) is None


def test_an_entry_under_another_name_is_a_miss(entry):
    entry.rename(entry.with_stem(disk_cache.key_for("b")))
    assert disk_cache.load(disk_cache.key_for("b")) is None


def test_the_cache_is_private(entry):
    assert (stat.S_IMODE(entry.stat().st_mode), stat.S_IMODE(entry.parent.stat().st_mode)) == (0o600, 0o700)


def test_the_cache_is_capped(entry, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 10_000)
    for number in range(2000):
        disk_cache.save(disk_cache.key_for(str(number)), b"x" * 1000)
    assert len(list(entry.parent.iterdir())) < 400
