"""The benchmarks' workloads at sizes that an emulator or PoCL gets through quickly."""

from dataclasses import replace

from benchmarks.workloads import WORKLOADS


def shrink(name, monkeypatch):
    """For the rest of the test, its awkward sizes have a quarter of the batch and two layers."""
    sizes = WORKLOADS[name].awkward
    small = replace(sizes, batch=sizes.batch // 4 + 1, depth=2)
    monkeypatch.setitem(WORKLOADS, name, replace(WORKLOADS[name], awkward=small))
