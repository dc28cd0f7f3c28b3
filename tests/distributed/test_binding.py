"""Open MPI's default binding is undone where it leaves cores idle, and one that the user chose is kept."""

import os
import warnings

import pytest
from launching import launch

from hotloop.distributed import binding
from hotloop.distributed.launcher import Launcher

EVERY_CORE = os.sched_getaffinity(0)
PROGRAM = """
import os, threading
print(os.sched_getaffinity(0))
earlier = threading.Thread(target=threading.Event().wait, daemon=True)
earlier.start()
import hotloop
print(os.sched_getaffinity(0), os.sched_getaffinity(earlier.native_id), sep="\\n")
"""


@pytest.mark.parametrize("options", [[], ["--bind-to", "core"]])
def test_a_lone_rank(options):
    job = launch(1, "-c", PROGRAM, mpi="openmpi", options=options)
    before, *after = job.stdout.splitlines()
    assert after == [before if options else str(EVERY_CORE)] * 2, job.stderr


@pytest.fixture
def released(monkeypatch, tmp_path):
    """The cores of a rank that was bound to the first of 8, and the number of warnings."""

    def release(line="", program="orterun", ranks=1, running="python x.py", now=(0,), others=(), **variables):
        cores = {1: set(range(8)), 2: set(now)}
        launcher = Launcher(1, tmp_path / "bin" / program, [2], ranks)
        lines = {1: f"mpiexec {line} /bin/python x.py --bind-to=x", 2: running}
        monkeypatch.setattr(binding, "find_launcher", lambda: launcher)
        monkeypatch.setattr(binding, "_arguments", lambda process: lines[process].split())
        monkeypatch.setattr(binding, "_as_started", {0})
        monkeypatch.setattr(os, "sched_getaffinity", cores.get)
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, allowed: cores.update({2: allowed}))
        usual = {"HOME": str(tmp_path), "OMPI_COMMAND": "/bin/python", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
        for name, value in (usual | variables).items():
            monkeypatch.setenv(name, value)
        with warnings.catch_warnings(record=True, action="always") as caught:
            binding.release([binding.is_asked_for(), *others], is_final=True)
        assert all("--bind-to none" in str(each.message) for each in caught)
        return len(cores[2]), len(caught)

    return release


@pytest.mark.parametrize(
    ("job", "cores", "warned"),
    [
        ({}, 8, 0),
        ({"ranks": 2}, 8, 0),
        ({"ranks": 8}, 1, 0),
        ({"line": "--map-by ppr:1:node --report-bindings --host core1"}, 8, 0),
        ({"line": "--map-by node:PE=1"}, 1, 0),
        ({"line": "--map-by=core"}, 1, 0),
        ({"line": "-bind-to core"}, 1, 0),
        ({"line": "--cpu-set 0"}, 1, 0),
        ({"line": "--rankfile ranks"}, 1, 0),
        ({"line": "--prtemca hwloc_default_binding_policy core"}, 1, 0),
        ({"program": "orted"}, 8, 0),
        ({"program": "orted", "OMPI_MCA_hwloc_base_binding_policy": "core"}, 1, 0),
        ({"program": "prted", "others": [False]}, 8, 0),
        ({"program": "prted", "others": [True]}, 1, 0),
        ({"program": "prted", "others": [None]}, 1, 1),
        ({"program": "hydra_pmi_proxy"}, 1, 0),
        ({"now": [2, 3]}, 2, 0),
        ({"running": "/bin/sh job.sh", "line": "job.sh", "OMPI_COMMAND": "job.sh"}, 8, 0),
        ({"line": "taskset -c 0", "OMPI_COMMAND": "taskset"}, 1, 1),
    ],
    ids=str,
)
def test_whose_binding_it_is(job, cores, warned, released):
    assert released(**job) == (cores, warned)


@pytest.mark.parametrize("file", [".openmpi/mca-params.conf", "etc/prte-mca-params.conf"])
def test_a_file_of_parameters_may_ask_for_it(file, released, tmp_path):
    (tmp_path / file).parent.mkdir()
    for comment, cores in (("# ", 8), ("", 1)):
        (tmp_path / file).write_text(f"pml = ob1\n{comment}hwloc_base_binding_policy = core\n")
        assert released() == (cores, 0)
