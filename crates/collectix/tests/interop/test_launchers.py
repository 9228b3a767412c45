"""An unchanged program under the launchers that clusters have."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import HELLO, assert_succeeds, greeting, wait_for

MANIFEST = Path(__file__).parents[4] / "examples" / "kubernetes.yaml"

STATIC = ["--master-addr=10.77.0.1", "--master-port=29500"]
ELASTIC = ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29500", "--rdzv-id=job"]


@pytest.mark.parametrize("rendezvous", [STATIC, ELASTIC], ids=["static", "c10d"])
def test_two_torchrun_agents_restart_the_job_after_a_kill(cluster, rendezvous):
    agents = []
    for number, host in enumerate(cluster.pair()):
        host.set_names("10.77.0.1 node0\n10.77.0.2 node1")
        options = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--node-rank={number}",
            "--max-restarts=3",
            *rendezvous,
        ]
        command = ["-m", "torch.distributed.run", *options, "--no-python", HELLO, "--until", cluster.end]
        agents.append(host.start(sys.executable, *command))
    for agent in agents:
        agent.await_text(greeting(4), 2)
    os.kill(int(re.search(r"is process (\d+)", agents[1].output())[1]), signal.SIGKILL)
    for agent in agents:
        agent.await_text(greeting(4), 4)
    assert re.search(r"rank \d died", agents[0].output())
    cluster.release()
    for agent in agents:
        agent.finish()


def test_mpirun(cluster):
    host = cluster.host("10.77.0.1/24")
    command = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 4, HELLO, "--all-pairs"]
    for job in [host.start(*command) for _ in range(2)]:
        assert job.finish().count(greeting(4)) == 4


def test_srun_on_one_node(cluster):
    host, folder = cluster.host("10.77.0.1/24"), cluster.folder
    host.set_names("10.77.0.1 node0")
    subprocess.run(["mungekey", "--create", "--keyfile", folder / "munge.key"], check=True)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ["key", "pid", "seed", "log"]]
    host.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
    wait_for((folder / "munge").exists)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node0 CPUs=4
PartitionName=all Nodes=node0 Default=YES
""")
    slurm = {"SLURM_CONF": folder / "slurm.conf"}
    host.start("slurmctld", "-D", **slurm)
    wait_for(lambda: any(address.endswith(":6817") for address in host.listeners()))
    host.start("slurmd", "-D", **slurm)
    for options in [[], ["--mpi=pmi2"]]:
        job = host.start("srun", "-n", 4, *options, HELLO, "--all-pairs", **slurm)
        assert job.finish().count(greeting(4)) == 4


def test_slurm_s_variables_for_two_nodes(cluster):
    hosts = cluster.pair()
    hosts[1].set_names("10.77.0.1 node0")
    step = {
        "SLURM_JOB_ID": 81,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_STEP_NODELIST": "node[0-1]",
    }
    assert_succeeds([hosts[rank // 2].start(HELLO, SLURM_PROCID=rank, **step) for rank in range(4)])


def test_the_manifest_s_variables_when_the_first_pod_s_name_comes_late(cluster):
    variables = dict(re.findall(r'\{ name: (\w+), value: "?([\w.-]+)"? \}', MANIFEST.read_text()))
    pods = [cluster.host(f"10.77.0.{index + 1}/24") for index in range(4)]
    ranks = [pod.start(HELLO, JOB_COMPLETION_INDEX=index, **variables) for index, pod in enumerate(pods)]
    wait_for(pods[0].listeners)
    for pod in pods:
        pod.set_names("10.77.0.1 train-0.collectix")
    assert_succeeds(ranks)
