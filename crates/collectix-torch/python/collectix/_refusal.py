"""What becomes of a collective that this rank cannot make, while the others may have made theirs."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from ._member import Member
from ._origin import calling_line
from ._work import Work


class _HasMember(Protocol):
    _member: Member


_B = TypeVar("_B", bound=_HasMember)
_P = ParamSpec("_P")


def collective(method: Callable[Concatenate[_B, _P], Work]) -> Callable[Concatenate[_B, _P], Work]:
    """Marks a method that has a place in the group's order.

    If it raises, the library is told, so that this rank's next call is not taken for it. A lack of memory
    fails the group.
    """

    @functools.wraps(method)
    def guarded(backend: _B, /, *args: _P.args, **kwargs: _P.kwargs) -> Work:
        try:
            return method(backend, *args, **kwargs)
        except BaseException as error:
            if _is_lack_of_memory(error):
                backend._member.group().fail_for_memory(_bytes(args), calling_line())
            elif backend._member.is_open() and not hasattr(error, "_is_noted"):
                why = f"{method.__name__}: {str(error) or type(error).__name__}"
                backend._member.group().refuse(why, calling_line())
            raise

    return guarded


def _is_lack_of_memory(error: BaseException) -> bool:
    # On the CPU, PyTorch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def _bytes(argument: object) -> int:
    """The size of all the tensors in an argument, which is the most that the call copies."""
    if isinstance(argument, Tensor):
        dense = argument._values() if argument.is_sparse else argument
        return dense.numel() * dense.itemsize
    return sum(map(_bytes, argument)) if isinstance(argument, list | tuple) else 0
