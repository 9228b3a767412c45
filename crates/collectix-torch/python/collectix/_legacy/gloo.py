"""Lets collectix answer to the name `gloo`. Most of these versions build Gloo without asking any registry."""

import functools
import inspect
import warnings
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


@functools.cache
def redirect_gloo() -> None:
    make_group = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        names = set(dist.BackendConfig(asked).get_device_backend_map().values())
        if "gloo" not in names:
            return make_group(*args, **kwargs)
        if not names <= {"gloo", "collectix"}:
            why = "before PyTorch 2.16, collectix cannot share a group with another backend"
            warnings.warn(f'the group "{asked}" keeps Gloo: {why}', stacklevel=2)
            return make_group(*args, **kwargs)
        call.arguments["backend"] = dist.Backend("collectix")
        group, store = make_group(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup) and store is not None:
            # `get_backend` gives the name that was asked for, as code that hard-codes it expects.
            distributed_c10d._world.pg_map[group] = (asked, store)
        return group, store

    distributed_c10d._new_process_group_helper = redirected
