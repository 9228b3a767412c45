"""A rank's membership of one group: it turns operations on tensors into works."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from . import _arithmetic, _devices, _sparse
from ._backlog import Backlog
from ._memory import Memory, Step
from ._native import Call, Group, Operation
from ._origin import calling_line
from ._work import Work

# An operation, its inputs and its outputs.
Part: TypeAlias = tuple[Operation, list[Tensor], list[Tensor]]

_UNSET = timedelta(0)
# How long leaving waits for collectives that nobody has waited for, which the other ranks may need.
_LEAVING_PATIENCE = timedelta(seconds=5)


class Member:
    def __init__(self, group: Group, timeout: timedelta) -> None:
        self._group: Group | None = group
        self._last_collective: Call | None = None
        self._backlog = Backlog()
        self.collectives = 0
        self.set_timeout(timeout)

    def group(self, timeout: timedelta = _UNSET) -> Group:
        if self._group is None:
            raise DistBackendError("this process group has been destroyed")
        return self._group.with_timeout(timeout) if timeout > _UNSET else self._group

    def is_open(self) -> bool:
        return self._group is not None

    def set_timeout(self, timeout: timedelta) -> None:
        self._group = self.group().with_timeout(timeout)
        self.timeout = timeout

    def collective(
        self,
        operation: Operation,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        timeout: timedelta,
        is_written: bool = True,
    ) -> Work:
        call, steps = self._start(self.group(timeout), operation, inputs, outputs, is_written)
        return self._enqueue(call, list(outputs), steps)

    def all_reduce_sparse(self, tensor: Tensor, op: _arithmetic.Op, timeout: timedelta) -> Work:
        call, step = _sparse.all_reduce(self.group(timeout), tensor, op)
        return self._enqueue(call, [tensor], [step])

    def coalesced(self, parts: Iterable[Part], outputs: list[Tensor], timeout: timedelta) -> Work:
        """Several collectives as one work. There must be at least one."""
        steps: list[Step] = []
        calls: list[Call] = []
        for operation, part_inputs, part_outputs in parts:
            call, write_backs = self._start(self.group(timeout), operation, part_inputs, part_outputs, True)
            calls.append(call)
            steps += write_backs
        earlier = [step for call in calls[:-1] for step in (call.wait, call.check)]
        return self._enqueue(calls[-1], outputs, [*earlier, *steps])

    def barrier(self, timeout: timedelta) -> Work:
        """As with Gloo, the results of all earlier collectives are in their tensors when it ends."""
        call, _ = self._start(self.group(timeout), Operation("barrier"), [], [], is_written=False)
        self._last_collective = call
        self.collectives += 1
        return Work(
            call, [], [step for work in self._backlog.unsettled for step in (work.call.wait, work.settle)]
        )

    def transfer(self, operation: Operation, inputs: list[Tensor], outputs: list[Tensor]) -> Work:
        call, steps = self._start(self.group(), operation, inputs, outputs, is_written=True, is_queued=False)
        work = Work(call, inputs or outputs, steps)
        if steps:
            work.watch()
        return work

    def abort(self) -> None:
        if self._group is not None:
            self._group.abort()

    def leave(self) -> None:
        last, self._last_collective, self._group = self._last_collective, None, None
        if last is not None and last.wait(_LEAVING_PATIENCE):
            for work in list(self._backlog.unsettled):
                work.is_completed()

    def _enqueue(self, call: Call, outputs: list[Tensor], steps: list[Step]) -> Work:
        self._last_collective = call
        self.collectives += 1
        work = Work(call, outputs, steps)
        if steps:
            self._backlog.unsettled.add(work)
            work.watch()
        return work

    def _start(
        self,
        group: Group,
        operation: Operation,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        is_written: bool,
        is_queued: bool = True,
    ) -> tuple[Call, list[Step]]:
        """A send or a receive is not queued behind the collectives."""
        tensors = [*inputs, *outputs]
        stream = _devices.current_stream(_devices.common_device(tensors))
        dtype = _arithmetic.carrier(_common_dtype(tensors))
        memory = (self._backlog.stage if is_queued else Memory)(inputs, outputs, is_written)
        call = group.start(operation, dtype, memory.inputs, memory.outputs, stream, calling_line())
        if is_queued:
            self._backlog.note(call, memory)
        return call, memory.steps


def _common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise DistBackendError(f"the tensors of one call must have one dtype, and these have {names}")
    return dtypes.pop() if dtypes else torch.uint8
