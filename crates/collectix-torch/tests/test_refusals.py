"""After a refusal or a failed allocation, no call pairs with another step of the other ranks' loop."""

import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError


def step(length, op):
    """The Python half refuses any length but 4, and the library refuses BAND."""
    dist.reduce_scatter(part := torch.empty(2), list(torch.ones(length).split(2)), op)
    return part.tolist()


@pytest.mark.parametrize("length", [6, 4])
def test_the_next_step_after_a_refusal_on_one_rank_is_a_mismatch(on_ranks, length):
    @on_ranks(2)
    def _(rank):
        step(4, dist.ReduceOp.SUM)
        if rank == 1:
            with pytest.raises(DistBackendError):
                step(length, dist.ReduceOp.BAND)
        with pytest.raises(
            DistBackendError, match=r"its call at .*test_refusals.py:\d+ was refused: reduce_sc"
        ):
            step(4, dist.ReduceOp.SUM)


def test_a_step_that_all_refuse_leaves_the_group_healthy_whichever_half_refuses_it(on_ranks):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(DistBackendError):
            step([6, 4][rank], dist.ReduceOp.BAND)
        assert step(4, dist.ReduceOp.SUM) == [2, 2]


def test_a_corrected_call_from_another_line_pairs(on_ranks):
    @on_ranks(2)
    def _(rank):
        part = torch.empty(2)
        try:
            dist.reduce_scatter(part, [torch.ones(2)] * (2 + rank))
        except DistBackendError:
            dist.reduce_scatter(part, [torch.ones(2)] * 2)
        assert part.tolist() == [2, 2]


def test_strict_mode_compares_the_python_lines(on_ranks, monkeypatch):
    monkeypatch.setenv("COLLECTIX_STRICT", "1")

    @on_ranks(2)
    def _(rank):
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))(torch.ones(4)).sum().backward()
        calls = [
            lambda: dist.all_reduce(torch.ones(1)),
            lambda: dist.all_reduce(torch.full([1], 100.0)),
        ]
        with pytest.raises(DistBackendError, match="rank 1, in strict mode, called all_reduce"):
            calls[rank]()


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_a_copy_that_cannot_be_allocated_fails_the_group(on_ranks):
    @on_ranks(2)
    def _(rank):
        strided = torch.empty(128 << 20, 2, dtype=torch.uint8)[:, 0]
        dist.barrier()
        if rank == 1:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), resource.RLIM_INFINITY))
        for tensor in [strided, torch.ones(1)]:
            with pytest.raises(DistBackendError, match=f"rank 1 has no memory for {128 << 20} bytes"):
                dist.all_reduce(tensor)


def test_the_next_step_after_a_refused_receive_is_a_mismatch(on_ranks):
    @on_ranks(2)
    def _(rank):
        def exchange(tensor):
            return dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)

        if rank == 1:
            with pytest.raises(DistBackendError, match="an expanded tensor"):
                exchange(torch.ones(1).expand(4))
        with pytest.raises(DistBackendError, match="refused"):
            exchange(torch.ones(4))
