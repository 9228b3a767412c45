"""Sends and receives follow Gloo's rules."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

SHORT = timedelta(milliseconds=400)


def test_a_send_or_receive_may_stand_for_longer_than_the_timeout(on_ranks):
    @on_ranks(2)
    def _(rank):
        group, received = dist.new_group([0, 1], timeout=SHORT), torch.zeros(3)
        if rank == 0:
            works = [
                dist.irecv(received[:1], 1, group, tag=1),
                dist.irecv(received[1:2], None, group, tag=2),
                dist.isend(torch.ones(1), 1, group, tag=3),
            ]
            with pytest.raises(DistBackendError, match="the call goes on"):
                works[0].wait(2 * SHORT)
        time.sleep(3 * SHORT.total_seconds())
        dist.barrier()
        if rank == 1:
            works = [dist.isend(torch.ones(1), 0, group, tag) for tag in (1, 2)]
            works.append(dist.irecv(received[2:], 0, group, tag=3))
        dist.barrier()
        assert all(work.wait() for work in works)
        dist.all_reduce(received)
        assert received.tolist() == [1, 1, 1]


@pytest.mark.parametrize("wait", [lambda work: work.wait(), lambda work: work.get_future().wait()])
def test_the_timeout_runs_from_the_wait_and_names_the_receive(on_ranks, wait):
    @on_ranks(2)
    def _(rank):
        group = dist.new_group([0, 1], timeout=SHORT)
        if rank == 0:
            work = dist.irecv(torch.zeros(1), 1, group, tag=7)
            time.sleep(2 * SHORT.total_seconds())
            began = time.monotonic()
            with pytest.raises(RuntimeError, match=r"(?s)recv.*tag 7.*rank 1"):
                wait(work)
            assert time.monotonic() - began >= SHORT.total_seconds()
        dist.barrier()


@pytest.mark.parametrize("length", [0, 3, 1 << 20])
def test_a_receive_may_be_longer_or_plain_bytes(on_ranks, length):
    @on_ranks(2)
    def _(rank):
        sent = torch.arange(length, dtype=torch.float32)
        longer, strided = torch.full([length + 2], -1.0), torch.full([length + 2, 2], -1.0)[:, 0]
        raw, typed = torch.empty(4 * length, dtype=torch.uint8), torch.empty(length)
        for source, target in [(sent, longer), (sent, strided), (sent, raw), (sent.view(torch.uint8), typed)]:
            dist.send(source, 1) if rank == 0 else dist.recv(target, 0)
        if rank == 1:
            expected = torch.cat([sent, torch.full([2], -1.0)])
            assert longer.equal(expected) and strided.equal(expected)
            assert raw.equal(sent.view(torch.uint8)) and typed.equal(sent)


@pytest.mark.parametrize("target", [torch.empty(3), torch.empty(4, dtype=torch.int32)])
def test_a_receive_that_is_too_short_or_of_another_type_is_a_mismatch(on_ranks, target):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(DistBackendError, match=r"rank 0 called send\(4 . f32"):
            dist.send(torch.ones(4), 1) if rank == 0 else dist.recv(target, 0)
