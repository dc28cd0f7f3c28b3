"""Jobs of several ranks: what they compute, and how they end."""

import os
import runpy
from pathlib import Path

import pytest
from launching import launch

CASES = runpy.run_path(str(Path(__file__).with_name("on_every_rank.py")))["CASES"]


def run_cases(ranks, names, **where):
    program = f"""
import os, hotloop, on_every_rank
os.environ["THREADS_ALONE"] = str(hotloop.get_num_threads())
on_every_rank.main({names})
"""
    job = launch(ranks, "-c", program, HOTLOOP_NUM_THREADS="", HOTLOOP_MODE="auto", **where)
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.split()) == sorted(names * ranks)


def test_two_ranks_reproduce_one_process_and_pass_every_other_case():
    run_cases(2, list(CASES))


def test_three_ranks():
    names = ["gradients_accumulate", "a_gradient_is_absent_only_if_no_rank_has_it", "collectives_agree_with_numpy"]
    run_cases(3, names)


def test_open_mpi_runs_with_the_mpich_wheel_installed():
    names = [
        "collectives_agree_with_numpy",
        "mpi4py_works_as_it_does_alone",
        "a_ranks_child_knows_the_rank_and_stays_out",
    ]
    run_cases(2, names, mpi="openmpi", options=["--oversubscribe"])


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_two_hosts(mpi, hosts):
    def received():
        (line,) = (x for x in hosts.run(hosts.addresses[1], "cat /proc/net/dev").splitlines() if "wire:" in x)
        return int(line.split()[1])

    before = received()
    program = f"import on_every_rank; on_every_rank.on_a_host_of_its_own({os.sched_getaffinity(0)})"
    job = launch(2, "-c", program, mpi=mpi, hosts=hosts, HOTLOOP_NUM_THREADS="")
    assert job.returncode == 0, job.stderr
    assert received() - before > 4_000_000


def test_tensors_on_a_device_go_through_the_host(gpu):
    job = launch(2, "-c", f"import on_every_rank; on_every_rank.on_a_device({gpu!r})")
    assert job.returncode == 0, job.stderr


INTERRUPTED = """
if rank() == 1:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with contextlib.suppress(KeyboardInterrupt):
        barrier()
    sys.exit()
time.sleep(1000)
"""
FAILURES = {
    "raises": ("if rank() == 1: {}['lost']", ["KeyError: 'lost'", "rank 1 failed"]),
    "exits": ("if rank() == 1: sys.exit('no data')", ["no data", "rank 1 at the end of its program"]),
    "is killed": ("if rank() == 1: os.kill(os.getpid(), signal.SIGKILL)", []),
    "is interrupted": (INTERRUPTED, ["rank 1 left in the middle of an exchange"]),
    "has no mpi4py": ("sys.modules['mpi4py'] = None", ["PMI_SIZE=2", "pip install 'hotloop[mpi]'"]),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_rank_that_fails_ends_the_job(failure):
    code, messages = FAILURES[failure]
    imports = "import contextlib, os, signal, sys, time\nfrom hotloop.distributed import *"
    job = launch(2, "-c", f"{imports}\n{code}\nbarrier()\nprint('went on')")
    assert job.returncode != 0
    assert "went on" not in job.stdout
    assert all(message in job.stderr for message in messages), job.stderr


def test_another_mpis_launcher_does_not_give_separate_worlds():
    job = launch(None, "-c", "import hotloop; hotloop.distributed.rank()", SLURM_STEP_NUM_TASKS=2)
    assert job.returncode != 0
    assert "SLURM_STEP_NUM_TASKS=2), but MPI finds a world of size 1" in job.stderr


def test_a_launcher_that_mpich_cannot_speak_to_says_what_to_set():
    job = launch(None, "-c", "import hotloop; hotloop.distributed.rank()", PMIX_RANK=0, PMIX_NAMESPACE="job")
    assert job.returncode == 1
    assert "set MPI4PY_LIBMPI to" in job.stderr
