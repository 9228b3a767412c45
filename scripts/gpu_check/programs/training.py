"""Trains in parallel with the backend "collectix", and compares the weights with those of one process.

usage: python -m gpu_check.programs.training cpu|cuda CASE...   (as each of two ranks)

The reference uses the whole batch, on the CPU, in double precision and with no communication.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from collectix.ddp import int8_compress_hook
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from . import cases

STEPS, BATCH, INPUTS, HIDDEN, OUTPUTS = 8, 16, 33, 256, 5

Wrap = Callable[[nn.Sequential], nn.Module]


def train(wrap: Wrap, share: slice, device: str, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    layers = [nn.Linear(INPUTS, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, OUTPUTS)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]).to(device, dtype)
    batches = torch.randn(STEPS, BATCH, INPUTS + OUTPUTS).to(device, dtype)
    wrapped = wrap(model)
    # The `foreach` form, which a GPU gets by default, cannot take a model that is only partly sharded.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for batch in batches[:, share]:
        nn.functional.mse_loss(wrapped(batch[:, :INPUTS]), batch[:, INPUTS:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = (
        weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()
    )
    return [weight.detach().to("cpu", torch.float64) for weight in weights]


def compare(wrap: Wrap, share: slice, device: str, tolerance: float = 1e-5) -> None:
    expected = train(lambda model: model, slice(None), "cpu", torch.float64)
    torch.testing.assert_close(train(wrap, share, device, torch.float32), expected, rtol=0, atol=tolerance)


def own_share() -> slice:
    return slice(dist.get_rank(), None, dist.get_world_size())


def ddp(device: str) -> None:
    # Small buckets, so that some are reduced while the backward pass goes on.
    compare(lambda model: DistributedDataParallel(model, bucket_cap_mb=0.01), own_share(), device)


def compressed(device: str) -> None:
    def hooked(model: nn.Sequential) -> nn.Module:
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.01)
        wrapped.register_comm_hook(None, int8_compress_hook)
        return wrapped

    compare(hooked, own_share(), device, tolerance=5e-3)


def fsdp2(device: str) -> None:
    def shard(model: nn.Sequential) -> nn.Module:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        # Each layer is gathered by itself, so that the next is prefetched on another stream.
        for layer in model[::2]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    compare(shard, own_share(), device)


def tensor_parallel(device: str) -> None:
    def split(model: nn.Sequential) -> nn.Module:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    compare(split, slice(None), device)


def wait(device: str) -> None:
    """`wait()` returns while the kernel before the call still runs, and yet the next kernel sees the sum."""
    tensor, seen = torch.zeros(1024, device=device), torch.zeros(1024, device=device)
    # The first round makes the communicator and loads the kernels, which may block.
    # In the second, the kernel before the call spins for about a second.
    for value, cycles in [(1, 1), (10, 2_000_000_000)]:
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        slept = torch.cuda.current_stream().record_event()
        tensor.fill_(value + dist.get_rank())
        dist.all_reduce(tensor, async_op=True).wait()
        has_blocked = slept.query()
        seen.copy_(tensor)
        assert seen.tolist() == [2 * value + 1] * 1024
    assert not has_blocked, "wait() held the host until the kernel had ended"


if __name__ == "__main__":
    cases.run(ddp, compressed, fsdp2, tensor_parallel, wait)
