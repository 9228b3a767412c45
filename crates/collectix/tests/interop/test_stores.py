"""The stores that need another program."""

import os
import sys

import pytest
from conftest import HELLO, assert_succeeds, await_joined, wait_for

# PyTorch holds the store's host until every rank has connected, so rank 0 gets no further either.
HOST_A_STORE = """
import datetime, torch.distributed
print("ready", flush=True)
torch.distributed.TCPStore("10.77.0.1", 29500, 4, True, datetime.timedelta(seconds=5))
"""


def start_redis(host, *more):
    options = ["--save", "", "--protected-mode", "no", "--requirepass", "secret", "--dir", host.files]
    host.start("redis-server", *options, *more).await_text("Ready to accept")


def test_redis_and_pytorch_conform(cluster):
    host = cluster.host()
    start_redis(host)
    tests = host.start(
        os.environ["COLLECTIX_TEST_UNITS"],
        "--ignored",
        "store::",
        COLLECTIX_TEST_REDIS="redis://:secret@127.0.0.1",
        COLLECTIX_TEST_PYTHON=sys.executable,
    )
    assert "ok. 3 passed" in tests.finish()


@pytest.mark.parametrize("store", ["file://{folder}/store", "redis://:secret@10.77.0.2?prefix=job"])
def test_a_job_restarts_on_what_killed_jobs_left(cluster, store):
    hosts, store = cluster.pair(), store.format(folder=cluster.folder)
    start_redis(hosts[1])
    whole = cluster.job(hosts * 2, held=True, COLLECTIX_STORE=store)
    await_joined(whole)
    for rank in whole:
        rank.child.kill()
    # One that never forms, because its last rank has another size.
    unformed = cluster.job(hosts * 2, COLLECTIX_STORE=store, each=lambda rank: {"WORLD_SIZE": 4 + rank // 3})
    assert "WORLD_SIZE=5" in unformed[0].finish(1)
    for rank in unformed:
        rank.child.kill()
    assert_succeeds(cluster.job(hosts[::-1] * 2, COLLECTIX_STORE=store))


def test_a_redis_cluster_conforms_and_ranks_meet_at_any_of_its_nodes(cluster):
    hosts = [cluster.host(f"10.77.0.{number}/24") for number in (1, 2, 3)]
    for host in hosts:
        start_redis(host, "--cluster-enabled", "yes")
    client = "REDISCLI_AUTH=secret redis-cli"
    hosts[0].run(f"{client} --cluster create 10.77.0.1:6379 10.77.0.2:6379 10.77.0.3:6379 --cluster-yes")
    wait_for(lambda: all("cluster_state:ok" in host.run(f"{client} cluster info") for host in hosts))
    units = [os.environ["COLLECTIX_TEST_UNITS"], "--ignored", "redis"]
    assert "ok. 1 passed" in hosts[0].start(*units, COLLECTIX_TEST_REDIS="redis://:secret@10.77.0.2").finish()
    assert_succeeds(
        cluster.job(hosts, each=lambda rank: {"COLLECTIX_STORE": f"redis://:secret@10.77.0.{rank + 1}"})
    )


@pytest.mark.parametrize("timeout", [3, 30], ids=["ranks time out", "store times out"])
def test_under_pytorch_s_store_every_missing_rank_is_named(cluster, timeout):
    host = cluster.host("10.77.0.1/24")
    host.start(sys.executable, "-c", HOST_A_STORE).await_text("ready")
    job = {"WORLD_SIZE": 4, "COLLECTIX_STORE": "tcp://10.77.0.1:29500?external", "COLLECTIX_TIMEOUT": timeout}
    for rank in [host.start(HELLO, RANK=rank, **job) for rank in (1, 3)]:
        assert "rank 0, rank 2 of 4 " in rank.finish(1)
