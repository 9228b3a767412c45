"""The one place that knows which GPUs there are."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ._native import Stream


def current_stream(tensors: Sequence[Tensor]) -> Stream:
    """Our handle on PyTorch's current stream, for a call whose tensors are not all on the host."""
    device, *others = {tensor.device for tensor in tensors}
    if others:
        names = " and ".join(sorted(map(str, [device, *others])))
        raise DistBackendError(f"the tensors of one call must be on one device, and these are on {names}")
    if device.type == "cuda":
        # A ROCm build of PyTorch calls its devices "cuda" too.
        wrap = Stream.hip if torch.version.hip else Stream.cuda
        return wrap(device.index, torch.cuda.current_stream(device).cuda_stream)
    raise DistBackendError(
        f"collectix takes tensors on the CPU and on AMD and NVIDIA GPUs, and this one is on {device}: "
        'name another backend for that device, as in "cpu:collectix,xpu:xccl"'
    )


def synchronize(device: torch.device) -> None:
    """Lets every stream see what this thread has queued."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
