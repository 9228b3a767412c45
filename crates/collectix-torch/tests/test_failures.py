"""Errors, interruptions and exits."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE, fork, python
from torch.distributed import DistBackendError
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

# Older versions cannot carry an exception's type through a future.
FUTURE_ERROR = DistBackendError if torch.__version__ >= "2.16" else RuntimeError


def test_a_mismatch_shows_both_calls_and_their_lines(on_ranks):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(
            DistBackendError, match=r"rank 1 called all_reduce\(sum, 11 . f32\) at .*failures"
        ):
            dist.all_reduce(torch.ones(10 + rank))


def test_a_death_is_named_in_ddp_s_backward(on_ranks):
    @on_ranks(3, statuses=[0, 0, -signal.SIGKILL])
    def _(rank):
        loss = (model := DistributedDataParallel(torch.nn.Linear(4, 4)))(torch.ones(4)).sum()
        dist.barrier()
        if rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(FUTURE_ERROR, match="rank 2 died"):
            loss.backward()
        del model


def test_a_group_under_another_backend_says_which_global_ranks_it_means(tmp_path):
    def main(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        group = dist.new_group([1, 2], backend="collectix")
        if rank > 0:
            with pytest.raises(DistBackendError, match=r"ranks 0 to 1 here are global ranks \[1, 2\]"):
                dist.all_reduce(torch.ones(rank), group=group)
        dist.barrier()

    fork(3, main)


@pytest.mark.parametrize("wait", ["all_reduce", "recv", "monitored_barrier", "backward"])
def test_ctrl_c_ends_a_wait(on_ranks, tmp_path, wait):
    @on_ranks(2, timeout=100)
    def _(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        waits = {
            "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
            "recv": lambda: dist.recv(torch.ones(1), 1),
            "monitored_barrier": lambda: dist.group.WORLD.monitored_barrier(),
            "backward": lambda: model(torch.ones(4)).sum().backward(),
        }
        if rank == 0:
            # A shell has its background jobs ignore the signal.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            started = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                try:
                    waits[wait]()
                finally:
                    print(f"{wait} ended {time.monotonic() - started - 0.3:.2f} s after Ctrl-C")
            assert time.monotonic() - started < 50, "it was the group's timeout that ended the wait"
            (tmp_path / "interrupted").touch()
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.02)


def test_abort_ends_pending_work_everywhere(on_ranks):
    @on_ranks(2)
    def _(rank):
        work = dist.irecv(torch.ones(1), 1 - rank)
        if rank == 0:
            dist.group.WORLD.abort()
        with pytest.raises(DistBackendError, match="rank 0 aborted"):
            work.wait()


def test_forked_loader_workers_do_no_harm(on_ranks):
    @on_ranks(2)
    def _(rank):
        for batch in DataLoader(torch.arange(8), batch_size=2, num_workers=2, multiprocessing_context="fork"):
            dist.all_reduce(total := batch.clone())
            assert total.equal(2 * batch)


def test_exit_with_pending_work_is_clean(tmp_path):
    script = """
dist.init_process_group("collectix", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
dist.irecv(torch.ones(3), 1 - dist.get_rank()).get_future().then(lambda future: None)
dist.all_reduce(torch.ones(1 << 24)[::2], async_op=True).get_future().then(lambda future: None)
"""
    for rank in [python(script, rank, tmp_path / "store") for rank in range(2)]:
        assert (rank.communicate(timeout=120)[1], rank.returncode) == ("", 0)


def test_an_old_torch_is_refused_by_name():
    script = """
torch.__version__ = type(torch.__version__)("2.4.1")
dist.init_process_group("collectix", store=dist.HashStore(), rank=0, world_size=1)
"""
    assert "needs PyTorch 2.9 or later, and this is 2.4.1" in python(script).communicate(timeout=120)[1]


def test_a_rank_that_ends_without_destroying_its_group_has_left_and_not_died(tmp_path):
    script = """
rank = int(sys.argv[2])
dist.init_process_group("collectix", f"file://{sys.argv[1]}", rank=rank, world_size=2)
dist.barrier()
if rank == 0:
    dist.all_reduce(torch.ones(1))
"""
    errors = [
        rank.communicate(timeout=PATIENCE)[1]
        for rank in [python(script, tmp_path / "store", n) for n in (0, 1)]
    ]
    assert "rank 1 left" in errors[0] and "Traceback" not in errors[1], errors


def test_a_mismatch_names_the_program_s_line_behind_a_decorator(on_ranks):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(dist.DistBackendError) as failure:
            dist.all_reduce_coalesced([torch.ones(1 + rank)])
        assert str(failure.value).count("test_failures.py:") == 2
