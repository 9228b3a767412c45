"""Ranks are forks of the test process, which spares each the import of PyTorch."""

import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta

os.environ.update(OMP_NUM_THREADS="1", COLLECTIX_DUMP_DIR="off", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch._dynamo  # Optimisers import it on first use, which is slow.
import torch.distributed as dist

PATIENCE = 120


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < f"{version}.dev0", reason=f"it needs PyTorch {version}")


def python(script, *arguments):
    command = [sys.executable, "-c", f"import sys, torch, torch.distributed as dist\n{script}"]
    return subprocess.Popen([*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True)


def fork(size, body, *, statuses=None):
    assert exit_statuses(size, body) == (statuses or [0] * size)


def exit_statuses(size, body):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=body, args=[rank]) for rank in range(size)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(PATIENCE)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture
def on_ranks(tmp_path):
    """A decorator that runs the function on each rank of a fresh default group."""

    def on(size, *, timeout=30, statuses=None):
        def run(body):
            def main(rank):
                store = dist.FileStore(str(tmp_path / body.__name__), size)
                limit = timedelta(seconds=timeout)
                dist.init_process_group("collectix", store=store, rank=rank, world_size=size, timeout=limit)
                body(rank)
                dist.destroy_process_group()

            fork(size, main, statuses=statuses)

        return run

    return on
