"""Checks the calls of `torch.distributed` on the backend "collectix", beside answers worked out on the host.

usage: python -m gpu_check.programs.calls cpu|cuda CASE...   (as each of two ranks)

On a GPU, a slow kernel writes each input. A call that did not wait for its stream would read zeros.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

from . import cases

# A few elements, and enough for several tiles.
LENGTHS = (6, 3_000_002)
# About five milliseconds.
SLOW_CYCLES = 10_000_000


def pattern(rank: int, length: int) -> Tensor:
    return (torch.arange(length) % 1009 * 4 + rank + 1).float()


def late(values: Tensor, device: str) -> Tensor:
    """A tensor that gets these values once the current stream has run a slow kernel."""
    source = values.to(device)
    tensor = torch.zeros_like(source)
    if device == "cuda":
        torch.cuda._sleep(SLOW_CYCLES)
    return tensor.copy_(source)


def expect(found: Tensor, expected: Tensor) -> None:
    """The clone is a kernel that reads the result on the current stream."""
    torch.testing.assert_close(found.clone().cpu(), expected, rtol=0, atol=0)


@contextlib.contextmanager
def side_stream(device: str) -> Iterator[None]:
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def raises(text: str) -> Iterator[None]:
    try:
        yield
    except DistBackendError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"there was no error about {text!r}")


def collectives(device: str) -> None:
    for length in LENGTHS:
        each_collective(device, length)
        with side_stream(device):
            each_collective(device, length)


def each_collective(device: str, length: int) -> None:
    rank, inputs = dist.get_rank(), [pattern(0, length), pattern(1, length)]
    total = inputs[0] + inputs[1]

    def own() -> Tensor:
        return late(inputs[rank], device)

    def zeros(count: int) -> Tensor:
        return torch.zeros(count, device=device)

    dist.all_reduce(tensor := own())
    expect(tensor, total)
    dist.broadcast(tensor := own(), 1)
    expect(tensor, inputs[1])
    dist.reduce(tensor := own(), 0)
    if rank == 0:
        expect(tensor, total)
    dist.all_gather_into_tensor(tensor := zeros(2 * length), own())
    expect(tensor, torch.cat(inputs))
    dist.all_gather(parts := [zeros(length), zeros(length)], own())
    expect(torch.cat(parts), torch.cat(inputs))
    dist.reduce_scatter_tensor(tensor := zeros(length // 2), own())
    expect(tensor, total.chunk(2)[rank])
    dist.all_to_all_single(tensor := zeros(length), own())
    expect(tensor, torch.cat([each.chunk(2)[rank] for each in inputs]))
    sent = [1, length - 1]
    dist.all_to_all_single(tensor := zeros(2 * sent[rank]), own(), [sent[rank]] * 2, sent)
    expect(tensor, torch.cat([each.split(sent)[rank] for each in inputs]))
    parts = [zeros(length), zeros(length)]
    dist.gather(own(), parts if rank == 1 else None, 1)
    if rank == 1:
        expect(torch.cat(parts), torch.cat(inputs))
    dist.scatter(tensor := zeros(length // 2), list(own().chunk(2)) if rank == 0 else None, 0)
    expect(tensor, inputs[0].chunk(2)[rank])


def types(device: str) -> None:
    values = [torch.tensor([1, 2, 0, 3]), torch.tensor([3, 2, 0, 1])]
    operators = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    for dtype in [*integers, torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        for op, function in operators.items():
            dist.all_reduce(tensor := late(values[dist.get_rank()].to(dtype), device), op)
            expect(tensor, functools.reduce(function, values).to(dtype))


def views(device: str) -> None:
    """A view gets its result, and nothing beside it is touched."""
    inputs = [pattern(rank, 120).view(4, 5, 6) for rank in (0, 1)]
    selections: list[Callable[[Tensor], Tensor]] = [
        lambda whole: whole[:, ::2],
        lambda whole: whole.transpose(0, 2),
        lambda whole: whole[1, 1, 1:4],
        lambda whole: whole[:0],
    ]
    for select in selections:
        with side_stream(device):
            whole, expected = late(inputs[dist.get_rank()], device), inputs[dist.get_rank()].clone()
            dist.all_reduce(select(whole), async_op=True).wait()
            select(expected).copy_(select(inputs[0] + inputs[1]))
            expect(whole, expected)


def messages(device: str) -> None:
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    for length in LENGTHS:
        for sender in (0, 1):
            tensor = late(pattern(rank, length), device)
            (dist.send if rank == sender else dist.recv)(tensor, peer)
            expect(tensor, pattern(sender, length))
        sent, received = late(pattern(rank, length), device), torch.zeros(length, device=device)
        transfers = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        expect(received, pattern(peer, length))
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]


def dropped(device: str) -> None:
    """PyTorch's allocator must not hand out an input's memory while a call still reads it."""
    for length in LENGTHS:
        output = torch.zeros(2 * length, device=device)
        work = dist.all_gather_into_tensor(
            output, late(pattern(dist.get_rank(), length), device), async_op=True
        )
        newcomers = [torch.full([length], -1.0, device=device) for _ in range(4)]
        work.wait()
        expect(output, torch.cat([pattern(0, length), pattern(1, length)]))
        expect(torch.cat(newcomers), torch.full([4 * length], -1.0))


def futures(device: str) -> None:
    """A callback's kernel sees the result, and the waiting stream sees the callback's."""
    for length in LENGTHS:
        with side_stream(device):
            work = dist.all_reduce(late(pattern(dist.get_rank(), length), device), async_op=True)
            doubled = work.get_future().then(lambda done: done.value()[0] * 2).wait()
            expect(doubled, 2 * (pattern(0, length) + pattern(1, length)))


def capture(device: str) -> None:
    """A call within a graph's capture is refused, and both the graph and the group still work."""
    tensor, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.mul_(3)
        with raises("captur"):
            dist.all_reduce(tensor)
    graph.replay()
    dist.all_reduce(tensor)
    expect(tensor, torch.full([4], 6.0))


def mismatch(device: str) -> None:
    """Ranks that disagree get an error, and their streams go on."""
    group = dist.new_group()
    dist.all_reduce(torch.ones(4, device=device), group=group)
    with raises("100000"):
        dist.all_reduce(torch.ones([4, 100_000][dist.get_rank()], device=device), group=group)
        dist.barrier(group)
    dist.all_reduce(tensor := torch.ones(4, device=device))
    expect(tensor, torch.full([4], 2.0))


if __name__ == "__main__":
    cases.run(collectives, types, views, messages, dropped, futures, capture, mismatch)
