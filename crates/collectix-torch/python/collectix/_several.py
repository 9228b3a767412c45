"""Collectives to which one rank passes several tensors, as it may with Gloo.

The rank makes one ordinary call, and does the rest by itself. So the ranks' lists may differ in length.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError

from . import _copies, _sparse
from ._native import Call, Group

_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def all_reduce(group: Group, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> Call:
    """Every tensor gets the reduction over all the tensors of all ranks."""
    _require_alike(tensors)
    name = opts.reduceOp.op.name  # type: ignore[union-attr]
    if name not in _COMBINERS:
        raise DistBackendError(
            f"ReduceOp.{name} takes one tensor from a rank, and this one passed {len(tensors)}"
        )
    group.await_results(tensors)
    own = functools.reduce(_COMBINERS[name], [tensor.detach() for tensor in tensors])
    if own.is_sparse:
        return _sparse.all_reduce(group, own, tensors, opts)
    steps = [_copies.write_back(tensor, own) for tensor in tensors]
    return _then(group, group.collective("all_reduce", [], [own], opts), steps, tensors)


def broadcast(group: Group, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> Call:
    """Every tensor gets the values of the one that `rootTensor` picks at the root."""
    _require_alike(tensors)
    if not 0 <= opts.rootTensor < len(tensors):
        raise DistBackendError(f"there is no tensor {opts.rootTensor} in a list of {len(tensors)}")
    source = tensors[opts.rootTensor]
    group.await_results([source])
    copy = _copies.contiguous_copy(source)
    steps = [_copies.write_back(tensor, copy) for tensor in tensors]
    return _then(group, group.collective("broadcast", [], [copy], opts), steps, tensors)


def all_gather(
    group: Group, size: int, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
) -> Call:
    """Every list of outputs gets the inputs of all ranks, rank by rank."""
    if len(outputs) != len(inputs) or any(len(row) != size * len(inputs) for row in outputs):
        raise DistBackendError(
            f"{len(inputs)} inputs need as many lists of {size * len(inputs)} outputs each"
        )
    targets = [tensor for row in outputs for tensor in row]
    _require_alike([*inputs, *targets])
    whole = inputs[0].new_empty(size * len(inputs), inputs[0].numel())
    steps = [_copies.write_back(*pair) for row in outputs for pair in zip(row, whole, strict=True)]
    return _then(group, group.collective("all_gather", inputs, [whole], opts), steps, targets)


def _require_alike(tensors: list[Tensor]) -> None:
    if not tensors:
        raise DistBackendError("the list of tensors is empty")
    if len({(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}) > 1:
        raise DistBackendError("the tensors of one rank must have one shape, dtype, device and layout")


def _then(group: Group, call: Call, steps: list[_copies.Step], written: list[Tensor]) -> Call:
    for step in steps:
        group.then(call, step, written)
    return call
