"""Values, types and layouts."""

import functools
import itertools
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from collectix import _copies
from torch.distributed import DistBackendError, ReduceOp

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]


def test_every_type_and_operator(on_ranks):
    arithmetic = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
    ordered = {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    cases = [
        ([*INTEGERS, *UNSIGNED], arithmetic | ordered | bitwise),
        (FLOATS, arithmetic | ordered | {ReduceOp.AVG: lambda a, b: (a + b) / 2}),
        ([*COMPLEX, torch.bool], {ReduceOp.SUM: torch.add}),
    ]

    @on_ranks(2)
    def _(rank):
        values = [torch.tensor([1, 2, 0, 3]), torch.tensor([3, 2, 0, 1])]
        for dtypes, operators in cases:
            for dtype in dtypes:
                for op, function in operators.items():
                    tensor = values[rank].clone().to(dtype)
                    dist.all_reduce(tensor, op)
                    expected = functools.reduce(function, values).to(dtype)
                    assert tensor.view(torch.uint8).equal(expected.view(torch.uint8)), (dtype, op)
        scaled = torch.ones(3)
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(rank + 1.0))
        assert scaled.tolist() == [3.0] * 3


def test_a_view_gets_its_values_and_nothing_beside_it_is_touched(on_ranks):
    views = [
        lambda whole: whole[:, ::2],
        lambda whole: whole.transpose(0, 3),
        lambda whole: whole.permute(0, 3, 1, 2),
        lambda whole: whole[1, 1:3, :, 2],
        lambda whole: whole[1, 1, 1, 1],
        lambda whole: whole[:0],
    ]

    @on_ranks(2)
    def _(rank):
        def fresh(rank):
            return torch.arange(120.0).view(2, 4, 3, 5) + 1000 * rank

        for view in views:
            for call, result in [
                (dist.all_reduce, view(fresh(0)) + view(fresh(1))),
                (lambda tensor: dist.broadcast(tensor, 1), view(fresh(1))),
                (lambda tensor: dist.send(tensor, 0) if rank else dist.recv(tensor, 1), view(fresh(1))),
            ]:
                whole, expected = fresh(rank), fresh(rank)
                call(view(whole))
                view(expected).copy_(result)
                assert whole.equal(expected)


def test_an_output_may_hold_its_own_input_and_lists_may_be_uneven(on_ranks):
    @on_ranks(3)
    def _(rank):
        whole = torch.full([6], rank)
        dist.all_gather_into_tensor(whole, whole[2 * rank : 2 * rank + 2])
        assert whole.tolist() == [0, 0, 1, 1, 2, 2]
        parts = [torch.empty(length) for length in range(3)]
        dist.all_gather(parts, torch.full([rank], float(rank)))
        assert torch.cat(parts).tolist() == [1, 2, 2]
        dist.reduce_scatter(own := torch.empty(rank), parts)
        assert own.tolist() == [3 * rank] * rank


def test_queued_calls_see_each_other_s_results_in_any_layout(on_ranks):
    @on_ranks(2)
    def _(rank):
        for first, second in itertools.product([torch.t, torch.flatten], repeat=2):
            tensor = torch.ones(3, 4)
            time.sleep(0.1 * rank)
            works = [dist.all_reduce(view(tensor), async_op=True) for view in (first, second)]
            assert all(work.wait() for work in works) and tensor.eq(4).all()

        own = (whole := torch.zeros(4))[2 * rank : 2 * rank + 2]
        time.sleep(0.1 * rank)
        dist.reduce_scatter_tensor(own, torch.arange(4.0), async_op=True)
        dist.all_gather_into_tensor(whole, own)
        assert whole.tolist() == [0, 2, 4, 6]


def test_only_a_tensor_that_needs_it_is_copied(on_ranks, monkeypatch):
    copied = []
    copy = _copies.contiguous_copy
    monkeypatch.setattr(
        _copies, "contiguous_copy", lambda tensor: copied.append(tensor.numel()) or copy(tensor)
    )

    @on_ranks(1)
    def _(rank):
        whole = torch.ones(6)
        dist.all_gather_into_tensor(whole[3:], whole[:3])
        assert not copied
        dist.all_gather_into_tensor(whole[:3], whole[::2])
        assert copied == [3]


def test_a_rank_may_pass_several_tensors_as_with_gloo(on_ranks):
    @on_ranks(2)
    def _(rank):
        def results(group):
            def fresh():
                return [torch.arange(6.0).view(2, 3).t() + 10 * rank + index for index in range(3)]

            second_of_rank_1 = dist.BroadcastOptions()
            second_of_rank_1.rootRank = second_of_rank_1.rootTensor = 1
            summed, largest, copies, inputs = ([tensor.contiguous() for tensor in fresh()] for _ in range(4))
            sparse = [tensor.to_sparse() for tensor in fresh()]
            gathered = [[torch.empty(3, 2) for _ in range(6)] for _ in range(3)]
            group.allreduce(summed).wait()
            group.allreduce(largest, ReduceOp.MAX).wait()
            group.allreduce(sparse).wait()
            group.broadcast(copies, second_of_rank_1).wait()
            group.allgather(gathered, inputs).wait()
            return summed, largest, [tensor.to_dense() for tensor in sparse], copies, gathered

        torch.testing.assert_close(results(dist.group.WORLD), results(dist.new_group(backend="gloo")))
        with pytest.raises(DistBackendError, match="one shape"):
            dist.group.WORLD.allreduce([torch.ones(1), torch.ones(2)])


def test_the_short_forms_of_a_group_s_methods(on_ranks):
    @on_ranks(2)
    def _(rank):
        group, limit = dist.group.WORLD, timedelta(seconds=20)
        tensor, parts = torch.tensor([rank + 1]), [torch.tensor([0]), torch.tensor([0])]
        group.allgather(parts, tensor).wait()
        assert torch.cat(parts).tolist() == [1, 2]
        group.reduce_scatter(tensor, parts, ReduceOp.SUM).wait()
        group.allreduce(tensor, op=ReduceOp.PRODUCT, timeout=limit).wait()
        assert tensor.item() == 8
        group.scatter(tensor, parts if rank == 1 else [], 1).wait()
        group.reduce(tensor, 1, ReduceOp.SUM).wait()
        group.broadcast(tensor, 1).wait()
        group.gather(parts if rank == 0 else [], tensor + rank, 0).wait()
        group.barrier(limit).wait()
        assert torch.cat(parts).tolist() == [[3, 4], [1, 2]][rank]


def test_all_to_all_and_mixed_coalescing(on_ranks):
    @on_ranks(3)
    def _(rank):
        sent = [torch.full([to], 10 * rank + to) for to in range(3)]
        expected = [10 * sender + rank for sender in range(3) for _ in range(rank)]
        dist.all_to_all(received := [torch.zeros(rank, dtype=torch.int64) for _ in range(3)], sent)
        assert torch.cat(received).tolist() == expected
        whole = torch.zeros(3 * rank, dtype=torch.int64)
        dist.all_to_all_single(whole, torch.cat(sent), [rank] * 3, [0, 1, 2])
        assert whole.tolist() == expected
        tensors = [torch.ones(2), torch.ones(3, dtype=torch.int32), torch.ones(1)]
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
        assert [tensor.tolist() for tensor in tensors] == [[3] * 2, [3] * 3, [3]]


def test_other_threads_run_during_a_wait(on_ranks):
    @on_ranks(2)
    def _(rank):
        side = dist.new_group([0, 1])
        if rank == 0:
            threading.Timer(0.1, dist.barrier, [side]).start()
        else:
            dist.barrier(side)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == 2


def test_subgroups_leak_nothing(on_ranks):
    @on_ranks(3)
    def _(rank):
        def churn(times):
            for _ in range(times):
                group = dist.new_group([0, 2])
                if rank != 1:
                    dist.all_reduce(torch.ones(9), group=group)
                    dist.destroy_process_group(group)
            dist.barrier()
            time.sleep(0.2)
            files, threads = (len(list(Path(f"/proc/self/{kind}").iterdir())) for kind in ["fd", "task"])
            # The watcher's threads belong to no group, and start when they are first needed.
            usage = files, threads - threading.active_count()
            dist.barrier()
            return usage

        assert churn(3) == churn(200)
