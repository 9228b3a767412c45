"""The handle on a running call."""

from __future__ import annotations

import logging
import threading
from datetime import timedelta
from typing import Literal, TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch._C import Future
from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled
from torch._C._distributed_c10d import WorkResult
from torch.distributed import DistBackendError
from torch.profiler import record_function

from . import _devices, _futures, _recording, _watcher
from ._futures import Promise
from ._native import Call

# The work whose `is_completed` this thread called last, while `behind` is asking.
_asked = threading.local()
_init = dist.Work.__init__

Handle: TypeAlias = "dist.Work | None"

# The groups that PyTorch's flight recorder watches, as it does by default from version 2.16 on.
_RECORDED_GROUPS = getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", {})
# A work that has succeeded. The flight recorder asks one that is written in C++ much more quickly than ours.
_SUCCEEDED = c10d.FakeWork()


class Work(dist.Work):
    """A work is *concluded* once its call has been settled and its futures are complete.

    Any thread that sees the call end concludes the work. The watcher sees to one that has futures or steps.
    """

    # Its number with the watcher, once it has been watched.
    watch_key: int | None = None
    # A stream has been made to wait for the call, so the program may never ask how that ends.
    is_unchecked = False

    def __init__(self, call: Call, outputs: list[Tensor]) -> None:
        _init(self)
        self.call = call
        self._outputs = outputs
        self._promises: dict[Literal["tensors", "status"], Promise] = {}
        if call.is_unsettled:
            _watcher.watch(self, is_urgent=True)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU, and with no timeout, this only makes the current stream wait if it can."""
        if not timeout and self.call.hold_stream():
            self.is_unchecked = True
            _watcher.watch(self, is_urgent=False)
            return True
        if not self.call.wait(timeout):
            assert timeout is not None
            raise DistBackendError(
                f"the wait timed out after {timeout.total_seconds():g} s; the call goes on"
            )
        if self.watch_key is not None:
            self.conclude()
        self.call.settle()
        return True

    def is_completed(self) -> bool:
        if hasattr(_asked, "work"):
            _asked.work = self
            return False
        has_ended = self.call.has_ended()
        if has_ended:
            self.conclude()
        return has_ended

    def is_success(self) -> bool:
        """Whether the call has ended, and ended well."""
        return self.is_completed() and self._error() is None

    def exception(self) -> Exception | None:
        return self._error() if self.is_completed() else None

    def get_future(self) -> Future[list[Tensor]]:  # type: ignore[override]
        """Ends with the output tensors, or fails as the call does."""
        self.call.start_timeout()
        if _recording.IS_ON:
            _recording.note_future(self.call)
        if self.call.ends_soon() and not self._promises.get("tensors") and self._error() is None:
            future = _futures.completed(self._outputs, self._outputs)
            if self.watch_key is not None:
                self.conclude()
        else:
            future = self._promise("tensors", Promise(self._outputs))
        return (
            _futures.as_tensor_list(future, self._outputs)
            if _futures.is_for_fp16_hook(self._outputs)
            else future
        )

    def get_future_result(self) -> Future[int]:  # type: ignore[override]
        """Ends with the number of a `WorkResult`. PyTorch's flight recorder asks for this of every call."""
        if self.call.has_succeeded:
            return _futures.SUCCESS
        return self._promise("status", Promise([]))

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.call.wait()
        sender = self.call.sender()
        if sender is None:
            raise DistBackendError("only a receive has a source rank")
        return sender

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def conclude(self) -> None:
        """Settles a call that has ended, and completes its futures, whose callbacks run here."""
        # A call on the host is spared the cost of entering a context.
        if (device := self.call.device) is None:
            self._keep_promises()
        else:
            with _devices.selected(device):
                self._keep_promises()
        _watcher.forget(self)

    def _keep_promises(self) -> None:
        error = self._error()
        if error is not None and self.__dict__.pop("is_unchecked", False):
            logging.getLogger("collectix").error(
                "a call failed after wait() had returned, so what the GPU has computed since is invalid: %s",
                error,
            )
        if promise := self._promises.get("status"):
            failure = WorkResult.TIMEOUT if self.call.has_timed_out else WorkResult.COMM_ERROR
            promise.keep((WorkResult.SUCCESS if error is None else failure).value, None)
        if promise := self._promises.get("tensors"):
            promise.keep(self._outputs, error)

    def disown_future(self, why: str) -> None:
        """Fails the future of the tensors alone. The call goes on, and may be asked for another."""
        promise = self._promises.get("tensors")
        if promise and not promise.future.done():
            self._promises.pop("tensors", None)
            with _devices.selected(self.call.device):
                promise.keep(None, DistBackendError(why))

    def _promise(self, kind: Literal["tensors", "status"], fresh: Promise) -> Future:  # type: ignore[type-arg]
        promise = self._promises.setdefault(kind, fresh)
        # The watch comes first, so that a thread which waits from now on knows to conclude the work.
        _watcher.watch(self, is_urgent=kind == "tensors")
        self.is_completed()
        return promise.future

    def _error(self) -> Exception | None:
        try:
            self.call.settle()
        except Exception as error:
            # The traceback would tie a future and this work in a cycle that Python cannot see.
            return error.with_traceback(None)
        return None


def work_for(call: Call, outputs: list[Tensor]) -> Handle:
    """What to give PyTorch for a call that has just been started."""
    if _profiler_enabled():
        work = Work(call, outputs)
        # The span lasts until the call has ended, as Gloo's does, so it shows the wait for a late rank.
        with record_function(f"collectix:{call.name}") as span:
            span._call_end_callbacks_on_future(work.get_future_result())
        return work
    if call.is_spent:
        return _SUCCEEDED if _RECORDED_GROUPS else None
    return Work(call, outputs)


def behind(wrapper: dist.Work) -> Work | None:
    """Our work inside one of PyTorch's wrappers. The only way in is a method that the wrapper forwards."""
    _asked.work = None
    try:
        dist.Work.is_completed(wrapper)
        return _asked.work  # type: ignore[no-any-return]
    finally:
        del _asked.work
