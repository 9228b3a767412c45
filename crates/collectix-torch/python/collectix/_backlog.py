"""Keeps a group's collectives in order where copies stand in for tensors.

The library runs calls in order. But a copy is taken when its call is made, and is written back after that has
ended, so it could miss an earlier call's result or hide its own from a later one.
"""

import threading
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from weakref import WeakSet

from torch import Tensor

from ._memory import Extent, Memory, storage_extents
from ._native import Call
from ._work import Work

_NOW = timedelta(0)


class Backlog:
    def __init__(self) -> None:
        # The works that have results to write back.
        self.unsettled: WeakSet[Work] = WeakSet()
        self._running: deque[tuple[Call, list[Extent]]] = deque()
        self._lock = threading.RLock()

    def stage(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_written: bool) -> Memory:
        """The memory for the next call, once it is sure to see the results of those before it."""
        with self._lock:
            while self._running and self._running[0][0].wait(_NOW):
                self._running.popleft()
        if self.unsettled:
            for work in list(self.unsettled):
                if _meet(work.unwritten(), [*inputs, *outputs]):
                    work.call.wait()
                    work.conclude()
        memory = Memory(inputs, outputs, is_written)
        if not memory.has_copies:
            return memory
        earlier = [call for call, written in list(self._running) if _meet(written, [*inputs, *outputs])]
        for call in earlier:
            call.wait()
        return Memory(inputs, outputs, is_written) if earlier else memory

    def note(self, call: Call, memory: Memory) -> None:
        self._running.append((call, memory.written))


def _meet(extents: list[Extent], tensors: list[Tensor]) -> bool:
    used = storage_extents(tensors)
    return any(start < stop and begin < end for start, end in extents for begin, stop in used)
