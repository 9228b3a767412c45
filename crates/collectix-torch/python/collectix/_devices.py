"""The one place that knows which GPUs there are."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ._native import Stream


def common_device(tensors: Sequence[Tensor]) -> torch.device:
    """The device of a call whose tensors are not all on the host."""
    device, *others = {tensor.device for tensor in tensors}
    if others:
        names = " and ".join(sorted(map(str, [device, *others])))
        raise DistBackendError(f"the tensors of one call must be on one device, and these are on {names}")
    return device


def current_stream(device: torch.device) -> Stream:
    """Our handle on PyTorch's current stream of a GPU."""
    if device.type == "cuda":
        # A ROCm build of PyTorch calls its devices "cuda" too.
        wrap = Stream.hip if torch.version.hip else Stream.cuda
        return wrap(device.index, torch.cuda.current_stream(device).cuda_stream)
    raise DistBackendError(
        f"collectix takes tensors on the CPU and on AMD and NVIDIA GPUs, and this one is on {device}: "
        'name another backend for that device, as in "cpu:collectix,xpu:xccl"'
    )


def selected(device: torch.device | None) -> AbstractContextManager[object]:
    """Makes a call's GPU current.

    A future runs its callbacks on the device of the thread that completes it. A background thread's would be
    GPU 0, on which every rank would then get a context.
    """
    return nullcontext() if device is None else torch.cuda.device(device)


def synchronize(device: torch.device) -> None:
    """Lets every stream see what this thread has queued."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
