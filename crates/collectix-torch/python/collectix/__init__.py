"""A torch.distributed backend over shared memory and TCP.

PyTorch finds it by name, so a program need not import it:

    torch.distributed.init_process_group("collectix")
"""

# Every `import torch` loads this module, so it imports as little as it can.
from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend, _DistributedBackendOptions

__all__ = ["register"]

# Older versions keep `is_completed` and the sender of a receive from a backend that is written in Python.
_OLDEST_TORCH = "2.16"


def register() -> None:
    """Makes the backend known to PyTorch, which calls this by itself if the package was installed."""
    import torch.distributed as dist

    dist.Backend.register_backend("collectix", _create, extended_api=True, devices=["cpu", "cuda"])


def _register_with_old_torch() -> None:
    """Most versions that are too old look for no backend, and would only call ours unknown."""
    import torch.distributed as dist

    if not _is_torch_supported() and dist.is_available():
        register()


def _is_torch_supported() -> bool:
    import torch

    # A nightly counts as the release that it leads to.
    return torch.__version__ >= f"{_OLDEST_TORCH}.dev0"


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Backend:
    import torch

    if not _is_torch_supported():
        raise RuntimeError(
            f"collectix needs PyTorch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
        )
    from ._groups import create

    return create(options)
