"""An unchanged program under the launchers of Open MPI, MPICH and Intel MPI."""

import os
import re
import time

import pytest
from conftest import HELLO, greeting

AS_ROOT = ["--allow-run-as-root", "--oversubscribe"]
OPEN_MPI = {
    "Open MPI 4": ["mpirun.openmpi", *AS_ROOT],
    "Open MPI 5": [os.environ["COLLECTIX_TEST_OPEN_MPI"], *AS_ROOT],
}
MPICH = {"MPICH 4": ["mpiexec.mpich"], "MPICH 5": [os.environ["COLLECTIX_TEST_MPICH"]]}
HYDRA = MPICH | {"Intel MPI": [os.environ["COLLECTIX_TEST_INTEL_MPI"]]}

# The rank numbered $1 starts only once the file $2 exists.
LATE = """rank=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}
    echo "started $rank"
    while [ $rank = $1 ] && [ ! -e $2 ]; do sleep 0.05; done
    shift 2; "$@" """


def under(launchers):
    return pytest.mark.parametrize("launcher", launchers.values(), ids=launchers.keys())


@pytest.fixture
def host(cluster):
    host = cluster.host("10.77.0.1/24")
    host.set_names("10.77.0.1 node0")
    return host


def assert_crossed_jobs_do_not_mix(cluster, start):
    """The first job's rank 1 and the second job's rank 0 are late, so the other two could make a group."""
    gate = cluster.folder / "gate"
    jobs = [start("sh", "-c", LATE, "sh", late, gate, HELLO, "--all-pairs") for late in (1, 0)]
    for job in jobs:
        job.await_text("started", 2)
    time.sleep(1)
    assert not any("is process" in job.output() for job in jobs)
    gate.touch()
    for job in jobs:
        assert sorted(re.findall(r"rank (\d) of 2 is process", job.finish())) == ["0", "1"]


@under(OPEN_MPI | HYDRA)
@pytest.mark.parametrize(
    "master", [{}, {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}], ids=["", "one port"]
)
def test_two_jobs_on_one_host(cluster, host, launcher, master):
    assert_crossed_jobs_do_not_mix(
        cluster, lambda *program: host.start(*launcher, "-n", 2, *program, **master)
    )


@under(HYDRA)
def test_two_jobs_on_two_hosts(cluster, launcher):
    hosts = cluster.pair()
    # Stands in for ssh.
    remote = cluster.folder / "remote"
    remote.write_text(f"""#!/bin/sh
        [ "$1" = 10.77.0.1 ] && namespace={hosts[0].namespace} || namespace={hosts[1].namespace}
        shift; exec nsenter --net=/run/netns/$namespace sh -c "$*" """)
    remote.chmod(0o755)
    options = [
        "-launcher",
        "rsh",
        "-launcher-exec",
        remote,
        "-iface",
        "eth0",
        "-hosts",
        "10.77.0.1,10.77.0.2",
    ]
    assert_crossed_jobs_do_not_mix(
        cluster,
        lambda *program: hosts[0].start(*launcher, *options, "-n", 2, *program, MASTER_ADDR="10.77.0.1"),
    )


@under(MPICH)
def test_pmi_port_needs_the_size(host, launcher):
    command = [*launcher, "-pmi-port", "-n", 2, HELLO]
    refusal = host.start(*command).finish(1)
    assert "WORLD_SIZE is not: mpiexec does not give it under -pmi-port" in refusal
    assert "is process" not in refusal
    assert host.start(*command, WORLD_SIZE=2).finish().count(greeting(2)) == 2


@under(HYDRA)
def test_local_ranks_in_separate_namespaces_use_the_master_address(cluster, launcher):
    hosts = cluster.pair()
    move = f'exec nsenter --net=/run/netns/{hosts[0].namespace[:-1]}$PMI_RANK "$0"'
    job = hosts[0].start(*launcher, "-n", 2, "sh", "-c", move, HELLO, MASTER_ADDR="10.77.0.1")
    assert job.finish().count(greeting(2)) == 2


@under(HYDRA)
def test_local_ranks_meet_though_the_master_address_is_another_host_s(cluster, launcher):
    job = cluster.pair()[0].start(*launcher, "-n", 2, HELLO, MASTER_ADDR="10.77.0.2")
    assert job.finish().count(greeting(2)) == 2


@under(OPEN_MPI)
def test_each_rank_has_its_own_tmp(host, launcher):
    # The program is opened first, because it may lie under /tmp.
    private = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'exec 9<"$0"; mount -t tmpfs none /tmp; exec /dev/fd/9',
        HELLO,
    ]
    assert host.start(*launcher, "-n", 4, *private, TMPDIR="/tmp").finish().count(greeting(4)) == 4
