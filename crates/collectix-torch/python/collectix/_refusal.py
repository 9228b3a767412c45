"""What becomes of a collective that this rank cannot make, while the others may have made theirs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ._native import Group

_Method = TypeVar("_Method", bound=Callable[..., object])


def report(group: Group, name: str, arguments: object, error: BaseException) -> None:
    """Tells the library once, so that it does not take this rank's next call for the one that raised `error`.

    A lack of memory fails the group, and that failure is raised instead.
    """
    if hasattr(error, "_is_reported"):
        return
    # On the CPU, PyTorch raises a plain RuntimeError for a lack of memory.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        group.fail_for_memory(_bytes(arguments))
    group.refuse(f"{name}: {str(error) or type(error).__name__}")
    error._is_reported = True  # type: ignore[attr-defined]


def may_refuse(method: _Method) -> _Method:
    """Marks a collective that can raise in its Python code. `Group.collective` reports its own errors."""

    @functools.wraps(method)
    def guarded(calls: Any, *args: object, **kwargs: object) -> object:
        try:
            return method(calls, *args, **kwargs)
        except BaseException as error:
            report(calls._group, method.__name__.lstrip("_"), args, error)
            raise

    return cast(_Method, guarded)


def _bytes(argument: object) -> int:
    """The size of all the tensors in an argument, which is the most that the call copies."""
    if isinstance(argument, Tensor):
        dense = argument._values() if argument.is_sparse else argument
        return dense.numel() * dense.itemsize
    return sum(map(_bytes, argument)) if isinstance(argument, list | tuple) else 0
