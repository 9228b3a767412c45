"""Makes the backend of a new process group."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, PrefixStore, ProcessGroup, Store, _DistributedBackendOptions

from . import _PYTHON_BACKENDS, _torch_is_at_least
from ._calls import Calls
from ._native import Group
from ._reconfigurable import ReconfigurableGroup

if _torch_is_at_least(_PYTHON_BACKENDS):
    from ._backend import attach
else:
    from ._process_group import attach  # type: ignore[assignment]


def create(options: _DistributedBackendOptions) -> Backend | ProcessGroup:
    if not torch.cuda.device_count():
        # `ShardedTensor` puts its tensors on any GPU type that the backend lists, even where there is no GPU.
        dist.Backend.backend_capability["collectix"] = ["cpu"]
    if getattr(options, "enable_reconfigure", False):
        return ReconfigurableGroup(options.group_rank, options.group_size, options.timeout, options.store)
    rank, members = options.group_rank, options.global_ranks_in_group
    if members and (world := _world_sharing(options.store)):
        group, members = world.subgroup(members, options.timeout)
    else:
        members = members or list(range(options.group_size))
        group = Group.join(options.store, rank, len(members), options.timeout, _legend(members))
    return attach(group, rank, members, options.timeout, options.store)


def _world_sharing(store: Store) -> Calls | None:
    """Our backend in the default group, if there is one.

    A group that meets through a store of its own may hold processes from outside the default group.
    """
    world = dist.group.WORLD
    if world is None or _innermost(store) is not _innermost(dist.distributed_c10d._get_default_store()):
        return None
    backends = (our_backend(world, device) for device in world._device_types)
    return next((backend for backend in backends if backend and backend.shares_links), None)


def our_backend(group: ProcessGroup, device: torch.device) -> Calls | None:
    """The group's backend for this type of device, if that is collectix."""
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Calls) else None


def _innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _legend(members: list[int]) -> str:
    """What to add to the errors of a group that joins by itself, and so numbers its ranks from zero."""
    if members == list(range(len(members))):
        return ""
    return f"\n  ranks 0 to {len(members) - 1} here are global ranks {members}"
