"""A torch.distributed backend over shared memory and TCP.

PyTorch finds it by name, so a program need not import it:

    torch.distributed.init_process_group("collectix")
"""

# Every `import torch` loads this module, so it imports as little as it can.
from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend, ProcessGroup, _DistributedBackendOptions

__all__ = ["register", "replace_gloo"]

_OLDEST_TORCH = "2.9"
# From this version on, PyTorch fully honours a `Backend` and a `Work` that are written in Python.
_PYTHON_BACKENDS = "2.16"


def register() -> None:
    """Makes the backend known to PyTorch, which calls this by itself if the package was installed."""
    _register_as("collectix")


def replace_gloo() -> None:
    """From now on, a group that asks for `"gloo"` gets collectix. This is for code that hard-codes the name.

    `COLLECTIX_REPLACE_GLOO=1` does the same with no change to the program. All ranks must choose alike.
    """
    register()
    if _torch_is_at_least(_PYTHON_BACKENDS):
        _register_as("gloo")
    else:
        from ._legacy.gloo import redirect_gloo

        redirect_gloo()


def _on_import_of_torch() -> None:
    """Older versions do not look for a backend's entry point, and none looks for a replacement of Gloo."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    if _is_switched_on("COLLECTIX_REPLACE_GLOO"):
        replace_gloo()
    elif not _torch_is_at_least(_PYTHON_BACKENDS):
        register()


def _register_as(name: str) -> None:
    import torch.distributed as dist

    dist.Backend.register_backend(name, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Backend | ProcessGroup:
    import torch

    if not _torch_is_at_least(_OLDEST_TORCH):
        raise RuntimeError(
            f"collectix needs PyTorch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
        )
    from ._groups import create

    return create(options)


def _torch_is_at_least(version: str) -> bool:
    import torch

    # A nightly, or a vendor's build such as "2.9.0a0+git1c57644", counts as the release that it leads to.
    return torch.__version__ >= f"{version}.dev0"


def _is_switched_on(variable: str) -> bool:
    """Reads a switch as the library reads its own."""
    value = os.environ.get(variable, "").strip()
    if value.lower() not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable}={value} is not 0 or 1")
    return value.lower() in ("1", "true", "yes", "on")
