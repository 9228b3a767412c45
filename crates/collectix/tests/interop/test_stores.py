"""The stores that need another program."""

import os
import sys

import pytest
from conftest import assert_succeeds, await_joined


def start_redis(host):
    options = ["--save", "", "--protected-mode", "no", "--requirepass", "secret", "--dir", host.files]
    host.start("redis-server", *options).await_text("Ready to accept")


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
