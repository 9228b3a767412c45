"""The copies that stand in for tensors which the library cannot use in place."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from . import _devices
from ._native import Call

# What is left to do once a call has succeeded. It may run on any thread, and again if it is interrupted.
Step: TypeAlias = Callable[[Call], None]


def contiguous_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def write_back(tensor: Tensor, copy: Tensor) -> Step:
    """The step that brings a result from a copy to its tensor."""
    if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        raise DistBackendError("an expanded tensor cannot hold a result, as its elements share memory")
    # `data` has a version counter of its own, so autograd sees no more than with a contiguous tensor.
    target = tensor.data

    def step(_: Call) -> None:
        # Either may have been made in inference mode, which this thread need not be in.
        with torch.inference_mode():
            target.copy_(copy.reshape(target.shape))
        _devices.synchronize(target.device)

    return step
