"""An unchanged program under torchrun and Kubernetes."""

import os
import re
import signal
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


def test_torchrun_with_a_store_that_knows_no_ping(cluster):
    torchrun = [os.environ["COLLECTIX_TEST_OLD_PYTHON"], "-m", "torch.distributed.run"]
    job = cluster.host("10.77.0.1/24").start(*torchrun, *STATIC, "--nproc-per-node=3", "--no-python", HELLO)
    assert job.finish().count(greeting(3)) == 3


def test_the_manifest_s_variables_when_the_first_pod_s_name_comes_late(cluster):
    variables = dict(re.findall(r'\{ name: (\w+), value: "?([\w.-]+)"? \}', MANIFEST.read_text()))
    pods = [cluster.host(f"10.77.0.{index + 1}/24") for index in range(4)]
    ranks = [pod.start(HELLO, JOB_COMPLETION_INDEX=index, **variables) for index, pod in enumerate(pods)]
    wait_for(pods[0].listeners)
    for pod in pods:
        pod.set_names("10.77.0.1 train-0.collectix")
    assert_succeeds(ranks)
