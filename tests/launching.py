"""Runs a Python program as the ranks of an MPI job, on this machine or on hosts that are made inside it."""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest

import hotloop as hl

TESTS = Path(__file__).parent
PATIENCE = 180
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    # These save it seconds of probing for network cards, and of waiting between signals.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_odls_base_sigkill_timeout": 0,
}


def _lacking(what):
    """Open MPI and the right to make namespaces are optional outside CI."""
    (pytest.fail if os.environ.get("HOTLOOP_TEST_REQUIRE_CLUSTER") else pytest.skip)(f"this needs {what}")


@functools.cache
def _mpiexec(mpi):
    """Both kinds go by one name, so each is asked what it is."""
    for folder in [sysconfig.get_path("scripts"), *os.get_exec_path()]:
        for name in ("mpiexec", f"mpiexec.{mpi}"):
            if found := shutil.which(name, path=folder):
                version = subprocess.run([found, "--version"], capture_output=True, text=True).stdout
                if ("HYDRA" if mpi == "mpich" else "open-mpi.org") in version:
                    return found
    assert mpi != "mpich", "pip install 'hotloop[mpi]'"
    _lacking("Open MPI, such as Debian's openmpi-bin")


class Hosts(NamedTuple):
    addresses: list
    shell: Path
    """Takes an address and a command, as ssh does."""

    def run(self, address, command):
        return subprocess.check_output([self.shell, address, command], text=True)

    def options(self, mpi):
        names = ",".join(self.addresses)
        if mpi == "mpich":
            return ["-launcher", "rsh", "-launcher-exec", self.shell, "-hosts", names]
        return ["--mca", "plm_rsh_agent", self.shell, "--host", names]


@contextlib.contextmanager
def two_hosts(folder):
    """Namespaces that are wired to each other and to nothing else. Each lasts as long as a pipe from this process."""
    unshare = ["unshare", "--net", "--uts", "--ipc"]
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])) or subprocess.run([*unshare, "true"]).returncode:
        _lacking("iproute2, and the right to make namespaces")
    hosts = Hosts(["10.0.0.1", "10.0.0.2"], folder / "remote")
    with contextlib.ExitStack() as stack:
        holders = {}
        for address in hosts.addresses:
            holder = subprocess.Popen(
                [*unshare, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(holder).stdout.readline()
            holders[address] = holder.pid
            (folder / str(holder.pid)).write_text(f"{uuid.uuid4()}\n")
        cases = " ".join(f"{address}) holder={pid};;" for address, pid in holders.items())
        # MPI's transports look for network devices in /sys, and tell hosts apart by the id of their boot.
        mounts = f"mount -t sysfs sysfs /sys; mount --bind {folder}/$holder /proc/sys/kernel/random/boot_id"
        enter = f'nsenter -t $holder --net --uts --ipc unshare --mount sh -c "{mounts}; $*"'
        hosts.shell.write_text(f"#!/bin/sh\ncase $1 in {cases} *) exit 1;; esac\nshift\nexec {enter}\n")
        hosts.shell.chmod(0o755)
        first, second = hosts.addresses
        hosts.run(first, f"ip link add wire type veth peer name wire netns {holders[second]}")
        for address in hosts.addresses:
            hosts.run(address, f"echo {address} > /proc/sys/kernel/hostname && ip address add {address}/24 dev wire")
            hosts.run(address, "ip link set lo up && ip link set wire up")
        for address in hosts.addresses:
            hosts.run(address, "until ip link show wire | grep -q 'state UP'; do sleep 0.05; done")
        yield hosts


def launch(ranks, *arguments, mpi="mpich", options=(), wrapper=(), hosts=None, folder=None, **environment):
    """Gives the finished process. With `ranks` None there is no launcher. A job that hangs fails the test."""
    command = [*wrapper, sys.executable, *arguments]
    if ranks:
        command = [_mpiexec(mpi), *options, *(hosts.options(mpi) if hosts else []), "-n", ranks, *command]
    if hosts:
        command = [hosts.shell, hosts.addresses[0], "exec", shlex.join(map(str, command))]
    paths = os.pathsep.join(map(str, [TESTS, TESTS / "distributed", Path(hl.__file__).parents[1]]))
    settings = {**os.environ, "PYTHONPATH": paths, **(_OPEN_MPI_SETTINGS if mpi == "openmpi" else {}), **environment}
    environment = {name: str(value) for name, value in settings.items()}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, text=True, **pipes) as job:
        try:
            output, errors = job.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            # The launcher passes this signal on to its ranks.
            job.terminate()
            pytest.fail(f"the job hung: {job.communicate()}")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
