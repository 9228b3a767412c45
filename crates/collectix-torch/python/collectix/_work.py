"""The handle on a running call."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistBackendError

from . import _watcher
from ._memory import Extent, Step, storage_extents
from ._native import Call

Future: TypeAlias = torch.futures.Future[list[Tensor]]

_NO_TIMEOUT = timedelta(0)


class Work(dist.Work):
    """Complete once the call has ended and its steps have run, on whichever thread first sees to them."""

    def __init__(self, call: Call, outputs: list[Tensor], steps: Sequence[Step]) -> None:
        super().__init__()
        self.call = call
        self._outputs = outputs
        self._lock = threading.Lock()
        # The lock guards the rest.
        self._steps = steps
        self._is_watched = False
        self._future: Future | None = None
        self._unclaimed: Future | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if not self.call.wait(timeout if timeout > _NO_TIMEOUT else None):
            raise DistBackendError(
                f"the wait timed out after {timeout.total_seconds():g} s; the call goes on"
            )
        self.conclude()
        self.settle()
        return True

    def is_completed(self) -> bool:
        if not self.call.wait(_NO_TIMEOUT):
            return False
        self.conclude()
        return True

    def get_future(self) -> Future:
        with self._lock:
            if self._future is None:
                gpus = {tensor.device for tensor in self._outputs if tensor.device.type != "cpu"}
                self._future = self._unclaimed = torch.futures.Future(devices=list(gpus))
            future = self._future
        if not self.is_completed():
            self.watch()
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        sender = self.call.sender()
        if sender is None:
            raise DistBackendError("only a receive has a source rank")
        return sender

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def watch(self) -> None:
        """Has the work conclude even if nobody looks at it again."""
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            _watcher.watch(self)

    def unwritten(self) -> list[Extent]:
        """The memory that its steps may yet write."""
        return storage_extents(self._outputs) if self._steps else []

    def settle(self) -> None:
        """Raises the error of a call that has ended, or brings its results to their tensors."""
        self.call.check()
        if self._steps:
            with self._lock:
                for step in self._steps:
                    step()
                self._steps = ()

    def conclude(self) -> None:
        """Settles a call that has ended, and completes its future, whose callbacks run here."""
        try:
            self.settle()
        except Exception as error:
            # The traceback would tie the future and this work in a cycle that Python cannot see.
            self._fulfil(error.with_traceback(None))
        else:
            self._fulfil(None)

    def disown_future(self, why: str) -> None:
        """Fails the future alone. The call goes on, and may be asked for another."""
        with self._lock:
            future, self._unclaimed = self._unclaimed, None
            if future is not None:
                self._future = None
        if future is not None:
            future.set_exception(DistBackendError(why))  # type: ignore[arg-type]

    def _fulfil(self, error: Exception | None) -> None:
        with self._lock:
            future, is_ours, self._unclaimed = self._future, self._unclaimed is not None, None
        if future is None:
            return
        if not is_ours:
            # Its claimant marks it as done before it runs any callback.
            while not future.done():
                time.sleep(0)
        elif error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(error)  # type: ignore[arg-type]
