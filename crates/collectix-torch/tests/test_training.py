"""Each way of training in parallel ends with the weights of one process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from conftest import needs_torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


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


@pytest.mark.parametrize("hook", ["builtin_fp16", "fp16", "power_sgd"])
def test_ddp_s_hooks_give_gloo_s_weights(on_ranks, hook):
    def hooked(group, model):
        model = DistributedDataParallel(model, process_group=group)
        if hook == "builtin_fp16":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        elif hook == "fp16":
            model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        else:
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model

    @on_ranks(2)
    def _(rank):
        groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
        ours, gloo_s = (train(partial(hooked, group), slice(3 * rank, 3 * rank + 3)) for group in groups)
        torch.testing.assert_close(ours, gloo_s, rtol=0, atol=0)


# The schedules of 2.9 send eight bytes to a receive of four, on any backend.
@needs_torch("2.10")
def test_a_pipeline_gives_the_gradients_of_one_process(on_ranks):
    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        model, inputs, targets = (
            nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)),
            torch.randn(8, 4),
            torch.randn(8, 3),
        )
        stage = PipelineStage(copy.deepcopy(model[rank]), rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
        schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
        nn.functional.mse_loss(model(inputs), targets).backward()
        torch.testing.assert_close(stage.submod.weight.grad, model[rank].weight.grad)
