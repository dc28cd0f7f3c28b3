"""A rank that leaves before it has joined ends the job if others wait for it, and only then."""

import pytest
from launching import launch

START = """
import os, subprocess, sys, time
is_last = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"
"""
# Whichever rank goes second waits for the other's file, or for the end of the process that the file names.
AFTER_IT_HAS_GONE = """
if is_last:
    os.symlink(f"/proc/{os.getpid()}/fd/1", "leaver")
while not is_last and (not os.path.islink("leaver") or os.path.exists("leaver")):
    time.sleep(0.02)
"""
WHILE_THE_OTHER_WAITS = """
import hotloop
from hotloop.distributed import library
start = library.start
library.start = lambda: (open("waiting", "w").close(), start())
while is_last and not os.path.exists("waiting"):
    time.sleep(0.02)
"""
LEAVINGS = {
    "before the import": f"{AFTER_IT_HAS_GONE}if is_last: os._exit(0)",
    "first": f"import hotloop{AFTER_IT_HAS_GONE}if is_last: sys.exit()",
    "second, by an error": f"{WHILE_THE_OTHER_WAITS}if is_last: {{}}['lost']",
    "having started MPI itself": "import hotloop, mpi4py.MPI\nif is_last: sys.exit(3)",
}


@pytest.mark.parametrize(
    ("mpi", "is_spread", "leaving"),
    [
        ("mpich", False, "before the import"),
        ("mpich", False, "having started MPI itself"),
        ("mpich", True, "before the import"),
        ("mpich", True, "first"),
        ("mpich", True, "second, by an error"),
        ("openmpi", False, "before the import"),
        ("openmpi", False, "having started MPI itself"),
        ("openmpi", True, "first"),
    ],
)
def test_a_rank_that_leaves_ends_the_job(mpi, is_spread, leaving, request, tmp_path):
    program = f"{START}{LEAVINGS[leaving]}\nimport hotloop\nhotloop.distributed.barrier()\nprint('went on')"
    where = {"hosts": request.getfixturevalue("hosts")} if is_spread else {}
    options = ["--oversubscribe"] * (mpi == "openmpi")
    job = launch(2, "-c", program, mpi=mpi, options=options, folder=tmp_path, **where)
    assert job.returncode != 0
    assert "went on" not in job.stdout
    assert "a rank left before its first call of hl.distributed" in job.stderr, job.stderr
    assert ("KeyError: 'lost'" in job.stderr) == ("error" in leaving)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_ranks_that_never_join_are_independent(mpi, hosts, tmp_path):
    program = f"{START}import hotloop{AFTER_IT_HAS_GONE}os.write(1, b'done ')"
    job = launch(2, "-c", program, mpi=mpi, hosts=hosts, folder=tmp_path)
    assert (job.returncode, job.stdout.split()) == (0, ["done", "done"]), job.stderr


def test_a_slow_rank_is_waited_for_and_its_children_are_not_taken_for_it():
    program = f"""{START}
import hotloop
if is_last:
    if not os.fork():
        sys.exit()
    assert os.wait()[1] == 0
    child = subprocess.run([sys.executable, "-c", "import hotloop; 1 / 0"], close_fds=False, capture_output=True)
    assert child.returncode == 1 and child.stderr.endswith(b"division by zero\\n")
    time.sleep(1)
assert hotloop.distributed.all_reduce(1).item() == 2
"""
    job = launch(2, "-c", program)
    assert job.returncode == 0, job.stderr
