"""Communication hooks for `DistributedDataParallel` that compress the gradients.

    from collectix.ddp import int8_compress_hook

    model.register_comm_hook(None, int8_compress_hook)

The first argument is the model's process group, or `None` for the default group. Its backend must be
collectix. A gradient is rounded at most twice at any number of ranks, and all ranks get the same bits.
"""

# DDP compares the hooks' annotations with its own types, so they must not be postponed.
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from ._groups import our_backend

__all__ = ["bf16_compress_hook", "int4_compress_hook", "int8_compress_hook"]


def bf16_compress_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> Future[torch.Tensor]:
    """Sends half the bytes of `float32`. Unlike PyTorch's hook of this name, it adds in `float32`."""
    return _average(group, bucket, "bf16")


def int8_compress_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> Future[torch.Tensor]:
    """Sends about a quarter of the bytes of `float32`."""
    return _average(group, bucket, "int8")


def int4_compress_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> Future[torch.Tensor]:
    """Sends about an eighth of the bytes of `float32`."""
    return _average(group, bucket, "int4")


def _average(group: dist.ProcessGroup | None, bucket: GradBucket, codec: str) -> Future[torch.Tensor]:
    if not (group is None or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"the state of {codec}_compress_hook must be a process group or None, not {group!r}")
    group, gradients = group or dist.distributed_c10d._get_default_group(), bucket.buffer()
    backend = our_backend(group, gradients.device)
    if backend is None:
        raise ValueError(
            f"{codec}_compress_hook needs a process group whose backend is collectix, and this one's is "
            f"{dist.get_backend(group)}: give the hook and the model dist.new_group(backend='collectix')"
        )
    if gradients.is_sparse:
        # Rows cannot be compressed, so they are averaged exactly, as DDP itself would.
        work = dist.all_reduce(gradients.div_(group.size()), group=group, async_op=True)
    else:
        work = backend.average_compressed(gradients, codec)
    return work.get_future().then(lambda done: done.value()[0])
