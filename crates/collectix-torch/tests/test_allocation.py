"""Tensors from `allocate_tensor`."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CPU = torch.device("cpu")


def allocate(size, dtype=torch.float32, device=CPU):
    return dist.group.WORLD._get_backend(CPU).allocate_tensor(size, dtype=dtype, device=device)


def is_in_shared_memory(tensor):
    with Path("/proc/self/maps").open() as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:collectix" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def test_an_allocated_tensor_is_shared_and_pairs_with_an_ordinary_one(on_ranks):
    @on_ranks(3)
    def _(rank):
        for size, dtype in [(0, torch.int64), (5, torch.float32), (300_001, torch.bfloat16)]:
            tensor = allocate(size, dtype) if rank else torch.empty(size, dtype=dtype)
            assert (tensor.shape, tensor.dtype) == ((size,), dtype)
            assert is_in_shared_memory(tensor) == (rank > 0 and size > 5)
            for step in range(3):
                dist.all_reduce(tensor.fill_(rank + step))
                assert torch.equal(tensor, torch.full_like(tensor, 3 + 3 * step))
        with pytest.raises(dist.DistBackendError, match="only on the CPU"):
            allocate(1, device=torch.device("meta"))


def test_memory_is_reused_only_once_its_last_view_is_gone(on_ranks):
    @on_ranks(2)
    def _(rank):
        view = allocate(100_000).fill_(7)[10:]
        address = view.untyped_storage().data_ptr()
        other = allocate(100_000).zero_()
        assert other.data_ptr() != address and view.eq(7).all()
        del view
        assert allocate(90_000).data_ptr() == address


def test_fsdp_gives_the_same_bits_on_allocated_tensors(on_ranks):
    def gradient(rank, allocates):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(300, 300), mesh=init_device_mesh("cpu", (2,)))
        model.set_allocate_memory_from_process_group_for_comm(allocates)
        for _ in range(3):
            model(torch.randn(2, 4, 300)[rank]).square().sum().backward()
        return model.weight.grad.full_tensor()

    @on_ranks(2)
    def _(rank):
        ordinary = gradient(rank, False)
        backend = dist.group.WORLD._get_backend(CPU)
        allocator = getattr(backend, "_calls", backend)._allocator
        assert not allocator._spares
        assert torch.equal(gradient(rank, True), ordinary)
        assert allocator._spares
