"""How groups are made, named and left."""

import os
import signal
import time
from datetime import timedelta

import collectix
import pytest
import torch
import torch.distributed as dist
from conftest import fork, needs_torch, python
from torch.distributed import DistBackendError, distributed_c10d
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec


def total(rank, group=None):
    dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
    return tensor.item()


def is_ours(group):
    return group._get_backend(torch.device("cpu")).name() == "collectix"


def test_a_group_with_a_store_of_its_own_may_hold_an_outside_process(tmp_path):
    """As a trainer sends its weights to a server. Processes 0 and 1 are one job, and 2 is another."""

    def main(process):
        job, rank, size = [("trainer", 0, 2), ("trainer", 1, 2), ("server", 0, 1)][process]
        dist.init_process_group("collectix", f"file://{tmp_path}/{job}", rank=rank, world_size=size)
        if process != 1:
            store, limit = dist.FileStore(f"{tmp_path}/bridge", 2), timedelta(seconds=30)
            bridge, _ = distributed_c10d._new_process_group_helper(
                2, process // 2, [], dist.Backend("collectix"), store, "bridge", timeout=limit
            )
            bridge.allreduce([tensor := torch.tensor([process + 1])]).wait()
            assert tensor.item() == 4
        assert total(rank) == 2 * size - 1

    fork(3, main)


def test_a_group_can_be_split(on_ranks):
    @on_ranks(3)
    def _(rank):
        if torch.__version__ >= "2.16.dev0":
            group = dist.split_group(split_ranks=[[0, 2], [1]])
        else:
            # There `dist.split_group` calls this only for a group that is bound to a GPU.
            group = dist.group.WORLD.split_group([[0, 2], [1]][rank % 2], group_name="half")
        assert total(rank, group) == [4, 2, 4][rank]


@needs_torch("2.16")
def test_a_group_can_be_shrunk(on_ranks):
    @on_ranks(3)
    def _(rank):
        group = dist.new_group()
        if rank != 1:
            assert total(rank, dist.shrink_group([1], group)) == 4
        dist.barrier()


@needs_torch("2.16")
@pytest.mark.parametrize(("backend", "debug"), [("cpu:collectix,cuda:gloo", "OFF"), ("collectix", "DETAIL")])
def test_mixed_backends_and_the_debug_wrapper(tmp_path, backend, debug):
    def main(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=2)
        assert total(rank) == total(rank, dist.new_group()) == 3
        dist.destroy_process_group()

    fork(2, main)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU, PyTorch moves the shards there")
def test_a_sharded_tensor_lives_on_the_cpu(on_ranks):
    @on_ranks(2)
    def _(rank):
        spec = ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
        sharded = sharded_tensor.full(spec, (4, 3), fill_value=rank + 1.0)
        sharded.gather(0, whole := torch.zeros(4, 3) if rank == 0 else None)
        assert rank == 1 or whole[:, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("name", ["gloo", "cpu:gloo", None])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_gloo_is_replaced_only_on_request(tmp_path, name, is_replaced):
    if name is None and torch.cuda.is_available():
        pytest.skip("PyTorch's default is NCCL here")

    def main(rank):
        if is_replaced:
            collectix.replace_gloo()
        dist.init_process_group(name, f"file://{tmp_path}/store", rank=rank, world_size=2)
        subgroup = dist.new_group(backend="gloo")
        assert is_ours(subgroup) == is_replaced and dist.get_backend(subgroup) == "gloo"
        assert name is None or is_ours(dist.group.WORLD) == is_replaced
        assert total(rank, subgroup) == 3
        dist.monitored_barrier(subgroup)
        dist.destroy_process_group()

    fork(2, main)


def test_a_variable_replaces_gloo_with_no_change_to_the_program(monkeypatch):
    script = """
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sys.exit(dist.group.WORLD._get_backend(torch.device("cpu")).name())
"""
    runs = []
    for value, expected in [
        (" True ", "collectix\n"),
        ("maybe", "COLLECTIX_REPLACE_GLOO=maybe is not 0 or 1"),
    ]:
        monkeypatch.setenv("COLLECTIX_REPLACE_GLOO", value)
        runs.append((python(script), expected))
    for run, expected in runs:
        assert expected in run.communicate(timeout=120)[1]


@pytest.mark.parametrize("is_waiting", [False, True])
def test_leaving_in_a_signal_handler_waits_for_no_call(on_ranks, monkeypatch, tmp_path, is_waiting):
    monkeypatch.setattr("collectix._exit._PATIENCE", timedelta(hours=1))

    def leave(*_):
        dist.destroy_process_group()
        (tmp_path / "left").touch()
        os._exit(7)

    @on_ranks(2, timeout=3600, statuses=[7, 0])
    def _(rank):
        if rank == 0:
            signal.signal(signal.SIGALRM, leave)
            work = dist.all_reduce(torch.ones(1), async_op=True)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            work.wait() if is_waiting else time.sleep(3600)
        while not (tmp_path / "left").exists():
            time.sleep(0.02)


def test_leaving_finishes_a_collective_that_nobody_waited_for(on_ranks):
    @on_ranks(2)
    def _(rank):
        time.sleep(0.3 * rank)
        work = dist.all_reduce(tensor := torch.ones(1 << 22), async_op=True)
        assert rank == 0 or (work.wait() and tensor.eq(2).all())


def test_a_destroyed_group_refuses_calls(on_ranks):
    @on_ranks(1)
    def _(rank):
        dist.destroy_process_group(group := dist.new_group())
        with pytest.raises(DistBackendError, match="has been destroyed"):
            group.allreduce([torch.ones(1)])
