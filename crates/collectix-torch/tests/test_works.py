"""What works and their futures say, and what PyTorch's own tools see of them."""

import gc
import os
import pickle
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import needs_torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError


def poll(work):
    while not work.is_completed():
        time.sleep(0.005)


def test_a_work_is_pending_until_its_peer_comes_and_keeps_its_tensor(on_ranks):
    @on_ranks(2)
    def _(rank):
        gate = dist.new_group([0, 1])
        starts = [
            lambda: dist.all_reduce(torch.ones(1 << 20), async_op=True),
            lambda: (
                dist.irecv(torch.zeros(5), tag=3) if rank == 0 else dist.isend(torch.full([5], 2.0), 0, tag=3)
            ),
            lambda: dist.isend(torch.full([5], 2.0), 1) if rank == 0 else dist.irecv(torch.zeros(5), 0),
        ]
        for start in starts:
            if rank == 1:
                dist.barrier(gate)
            work = start()
            future, status = work.get_future(), work.get_future_result()
            if rank == 0:
                with pytest.raises(DistBackendError, match="timed out"):
                    work.wait(timedelta(milliseconds=20))
                assert not (work.is_completed() or work.is_success() or work.exception())
                assert not (future.done() or status.done())
                gc.collect()
                dist.barrier(gate)
            assert status.wait() == c10d.WorkResult.SUCCESS.value
            assert future.wait()[0].eq(2).all() and work.result()[0].eq(2).all()
            assert work.is_completed() and work.is_success() and work.exception() is None


def test_every_method_of_a_failed_work_says_so(on_ranks):
    @on_ranks(2, statuses=[0, -signal.SIGKILL])
    def _(rank):
        gate = dist.new_group([0, 1])
        if rank == 1:
            dist.recv(torch.empty(1), 0, gate)
            os.kill(os.getpid(), signal.SIGKILL)
        work = dist.all_reduce(torch.ones(4), async_op=True)
        early = work.get_future()
        dist.isend(torch.ones(1), 1, gate)
        poll(work)
        assert not work.is_success()
        assert isinstance(work.exception(), DistBackendError) and "rank 1 died" in str(work.exception())
        assert work.get_future_result().wait() == c10d.WorkResult.COMM_ERROR.value
        for ask in [work.wait, work.result, work.synchronize, early.wait, work.get_future().wait]:
            with pytest.raises(RuntimeError, match="rank 1 died"):
                ask()


def test_the_status_of_a_call_that_timed_out_says_so(on_ranks):
    @on_ranks(2)
    def _(rank):
        hasty = dist.new_group([0, 1], timeout=timedelta(milliseconds=300))
        if rank == 0:
            status = dist.all_reduce(torch.ones(1), group=hasty, async_op=True).get_future_result()
            assert status.wait() == c10d.WorkResult.TIMEOUT.value
        dist.barrier()


def test_another_backend_s_works_are_left_alone(on_ranks):
    @on_ranks(2)
    def _(rank):
        work = dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"), async_op=True)
        assert work.wait() and work.is_success()


def test_a_callback_may_wait_for_a_later_future(on_ranks):
    @on_ranks(2)
    def _(rank):
        later, is_set = [], threading.Event()
        time.sleep(0.2 * rank)
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if rank == 0:
            first = first.then(lambda _: is_set.wait() and later[0].wait())
        time.sleep(0.2 * rank)
        later.append(dist.all_reduce(torch.ones(1), async_op=True).get_future())
        is_set.set()
        assert first.wait()[0].item() == later[0].wait()[0].item() == 2


def test_the_profiler_shows_the_wait_for_a_late_rank(on_ranks):
    @on_ranks(2)
    def _(rank):
        gate = dist.new_group([0, 1])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            if rank == 1:
                dist.barrier(gate)
                time.sleep(0.5)
            work = dist.all_reduce(torch.ones(4), async_op=True)
            if rank == 0:
                dist.barrier(gate)
            work.wait()
        (span,) = (event.time_range for event in profile.events() if event.name == "collectix:all_reduce")
        assert rank == 1 or span.elapsed_us() >= 500_000


@needs_torch("2.16")
def test_pytorch_s_flight_recorder_sees_calls_end(on_ranks):
    def states():
        return [entry["state"] for entry in pickle.loads(c10d._dump_fr_trace(backend="collectix"))["entries"]]

    @on_ranks(2)
    def _(rank):
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1 << 22), async_op=True).wait()
        assert states() == ["completed"] * 2
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        dist.barrier(async_op=True)
        if rank == 0:
            assert states()[2] == "scheduled"
            dist.send(torch.ones(1), 1)
        while states() != ["completed"] * 4:
            time.sleep(0.01)
