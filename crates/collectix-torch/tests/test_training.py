"""Each way of training in parallel ends with the weights of one process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

EXAMPLE = Path(__file__).parents[3] / "examples" / "torch_ddp.py"


def train(wrap, share):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))
    batches = torch.randn(20, 6, 12)
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches[:, share]:
        nn.functional.mse_loss(wrapped(batch[:, :7]), batch[:, 7:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (3,)))


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (3,)), plan)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fsdp, tensor_parallel])
def test_three_ranks_match_one(on_ranks, wrap):
    @on_ranks(3)
    def _(rank):
        share = slice(None) if wrap is tensor_parallel else slice(2 * rank, 2 * rank + 2)
        expected = train(lambda model: model, slice(None))
        torch.testing.assert_close(train(wrap, share), expected, rtol=0, atol=1e-6)


def test_the_example_runs_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = subprocess.check_output([sys.executable, *launcher, EXAMPLE], text=True, timeout=120)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 10
