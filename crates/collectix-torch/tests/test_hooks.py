"""The hooks that compress DDP's gradients."""

import pytest
import torch
import torch.distributed as dist
from collectix import ddp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ERRORS = {"bf16": 1 / 256, "int8": 1 / 250, "int4": 1 / 13}


def gradient_of(rank):
    return torch.randn(1000, generator=torch.Generator().manual_seed(rank))


@pytest.mark.parametrize("codec", ERRORS)
def test_the_average_is_within_the_bound_and_the_same_on_all_ranks(on_ranks, codec):
    @on_ranks(3)
    def _(rank):
        for group in [None, dist.new_group()]:
            model = DistributedDataParallel(nn.Linear(1000, 1, bias=False), process_group=group)
            model.register_comm_hook(group, getattr(ddp, f"{codec}_compress_hook"))
            model(gradient_of(rank)).backward()
            average, terms = model.module.weight.grad[0], torch.stack([gradient_of(r) for r in range(3)])

            bound = (2 * ERRORS[codec] + ERRORS[codec] ** 2) * terms.abs().amax(dim=1).mean()
            assert 1e-4 < (average - terms.mean(dim=0)).abs().max() <= bound
            first = average.clone()
            dist.broadcast(first, 0)
            assert torch.equal(first, average)


def test_an_infinity_reaches_the_loss_scaler_and_sparse_gradients_stay_exact(on_ranks):
    @on_ranks(2)
    def _(rank):
        model = DistributedDataParallel(nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)))
        model.register_comm_hook(None, ddp.int4_compress_hook)
        model(torch.tensor([rank])).sum().backward()
        rows = model.module[0].weight.grad.to_dense()
        assert torch.equal(rows[:2], model.module[1].weight.expand(2, 2) / 2)
        (model(torch.tensor([rank])).sum() * (torch.inf if rank else 1)).backward()
        assert model.module[1].bias.grad.item() == torch.inf


def test_ranks_with_different_hooks_and_a_group_of_gloo_get_errors(on_ranks):
    def backward(group, hook):
        model = DistributedDataParallel(nn.Linear(1000, 1), process_group=group)
        model.register_comm_hook(group, hook)
        model(gradient_of(0)).backward()

    @on_ranks(2)
    def _(rank):
        with pytest.raises(Exception, match="backend is collectix, and this one's is gloo"):
            backward(dist.new_group(backend="gloo"), ddp.int8_compress_hook)
        with pytest.raises(RuntimeError, match="compressed to int4"):
            backward(None, [ddp.int8_compress_hook, ddp.int4_compress_hook][rank])
