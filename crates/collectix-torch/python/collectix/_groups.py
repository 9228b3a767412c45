"""Makes the backend of a new process group."""

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from ._backend import Backend
from ._native import Group


def create(options: _DistributedBackendOptions) -> Backend:
    rank, size, members = options.group_rank, options.group_size, options.global_ranks_in_group
    if world := _world():
        return world.subgroup(members, options.timeout)
    members = members or list(range(size))
    # A group that joins by itself numbers its ranks from zero.
    legend = (
        "" if members == list(range(size)) else f"\n  ranks 0 to {size - 1} here are global ranks {members}"
    )
    return Backend(
        Group.join(options.store, rank, size, options.timeout, legend), rank, members, options.timeout
    )


def _world() -> Backend | None:
    """Ours in the default group, if that exists and has one."""
    world = dist.group.WORLD
    if world is None:
        return None
    backends = (world._get_backend(device) for device in world._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    unwrapped = (getattr(backend, "wrapped_pg", backend) for backend in backends)
    return next((backend for backend in unwrapped if isinstance(backend, Backend)), None)
