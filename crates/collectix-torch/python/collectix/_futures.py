"""PyTorch's futures, made so that its C++ code reads them rightly on every version."""

from __future__ import annotations

import functools
import sys
import threading
import time
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import Future
from torch._C._distributed_c10d import WorkResult

_T = TypeVar("_T")

# Older versions keep an exception as the future's value, which DDP would take for the gradients.
_CAN_FAIL = hasattr(Future, "_set_exception")


class Promise:
    """A future, which the first thread to keep the promise completes."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._claim = threading.Lock()
        self._inner: Future[Any] = Future(_gpus(tensors))
        # A callback that raises is the one way in which older versions can be made to fail a future.
        self.future = self._inner if _CAN_FAIL else self._inner.then(_value_or_raise)

    def keep(self, value: object, error: Exception | None) -> None:
        """Returns once the future is done, whichever thread has completed it."""
        if not self._claim.acquire(blocking=False):
            # The other thread marks the future as done before it runs any of the program's callbacks.
            while not self.future.done():
                time.sleep(0)
        elif error is not None and _CAN_FAIL:
            self._inner._set_exception(error)
        else:
            self._inner.set_result(value if error is None else error)


def completed(value: _T, tensors: list[Tensor]) -> Future[_T]:
    future: Future[_T] = Future(_gpus(tensors))
    future.set_result(value)
    return future


def _gpus(tensors: list[Tensor]) -> list[torch.device]:
    """All the tensors of a call are on one device."""
    return [] if not tensors or tensors[0].is_cpu else [tensors[0].device]


def _value_or_raise(future: Future[object]) -> object:
    value = future.value()
    if isinstance(value, Exception):
        raise type(value)(*value.args)
    return value


SUCCESS = completed(WorkResult.SUCCESS.value, [])


def is_for_fp16_hook(tensors: list[Tensor]) -> bool:
    """Whether the caller of `get_future`, which calls this, may be DDP's built-in `FP16_COMPRESS` hook.

    That is C++ code which the autograd engine or DDP's `Join` runs, so no line of the program is in between.
    """
    if not tensors or tensors[0].dtype is not torch.float16:
        return False
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_globals.get("__name__", "").startswith(
        ("torch.autograd", "torch.nn.parallel")
    )


def as_tensor_list(future: Future[list[Tensor]], tensors: list[Tensor]) -> Future[list[Tensor]]:
    """That hook needs a future whose value is a C++ list, which only TorchScript can make."""
    return _script().start(future, tensors)  # type: ignore[no-any-return]


@functools.cache
def _script() -> Any:
    return torch.jit.CompilationUnit("""
def finish(future: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    torch.wait(future)
    return tensors

def start(future: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return torch.jit._fork(finish, future, tensors)
""")
