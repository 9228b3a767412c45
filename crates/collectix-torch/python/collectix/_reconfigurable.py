"""A group whose members can be replaced: what `init_process_group(enable_reconfigure=True)` gives.

It is a whole `ProcessGroup` on every version, because Python cannot change the rank or size of a `Backend`.
Each reconfiguration leaves the old native group and joins a new one, so the two share no link and no call.
"""

from __future__ import annotations

import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError

from . import _handles
from ._calls import Calls
from ._native import Call, Group, Meeting
from ._process_group import ProcessGroup
from ._work import Work


class _Generation(Calls):
    """The calls of the group between one reconfiguration and the next."""

    def __init__(self, group: Group, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(group, rank, list(range(size)), timeout)

    def get_error(self) -> c10d.ErrorType:
        """torchft asks this before it commits. A death that has failed no call does not spoil the step."""
        if not self._group.has_failed():
            return c10d.ErrorType.SUCCESS
        return c10d.ErrorType.TIMEOUT if self._group.has_timed_out() else c10d.ErrorType.COMM_ERROR


class ReconfigurableGroup(ProcessGroup):
    supports_reconfigure = True

    def __init__(self, rank: int, size: int, timeout: timedelta, store: c10d.Store) -> None:
        first = _Generation(Group.unformed(), rank, size, timeout)
        # Until the first reconfiguration, the ranks are those that meet at the store.
        first.shares_links = False
        super().__init__(first, store)
        # Guards the fields below and the choice of `_calls`. Nothing waits for a peer under it.
        self._lock = threading.RLock()
        # The meeting that this process's handle stands for.
        self._next: Meeting | None = None
        self._running: Meeting | None = None
        # It stays open until the next reconfiguration, so that the other ranks can read why it failed.
        self._failed: Meeting | None = None
        self._is_destroyed = False

    def get_reconfigure_handle(self) -> str:
        """The handle stays the same until a reconfiguration uses it."""
        with self._lock:
            self._require_alive()
            self._next = self._next or Meeting()
            return _handles.handle_of(self._next)

    def reconfigure(self, opts: c10d.ReconfigureOptions) -> dist.Work:
        """Blocks until the new group has formed. Arguments that are refused leave the old one as it was."""
        ids = _handles.ids_by_rank(opts.handles)
        timeout = self._calls._timeout if opts.timeout is None else opts.timeout
        if timeout <= timedelta(0):
            raise DistBackendError(
                f"reconfigure: the timeout is {timeout.total_seconds():g} s, and must be more"
            )
        meeting, old = self._begin(ids)
        rank, group = ids.index(meeting.id), None
        try:
            old.retire()
            group = meeting.join(ids, rank, timeout)
            agreement = _agree(group, opts.uuid, ids)
            self._adopt(meeting, group, rank, len(ids))
        except BaseException as error:
            is_ours = isinstance(error, DistBackendError)
            meeting.give_up(rank, str(error) if is_ours else f"rank {rank} gave up with {error!r}")
            if group is not None:
                group.retire()
            with self._lock:
                self._running, self._failed = None, None if self._is_destroyed else meeting
            if is_ours:
                raise DistBackendError(f"reconfigure (uuid {opts.uuid}): {error}") from None
            raise
        return Work(agreement, [])

    def abort(self) -> None:
        with self._lock:
            if self._running:
                self._running.close()
            super().abort()

    def shutdown(self) -> None:
        with self._lock:
            self._is_destroyed = True
            for meeting in filter(None, (self._next, self._running, self._failed)):
                meeting.close()
        super().shutdown()

    def getRank(self) -> int:
        return self._calls.rank()

    def getSize(self) -> int:
        return self._calls.size()

    def _begin(self, ids: list[str]) -> tuple[Meeting, Group]:
        """Uses up this process's handle. Returns its meeting, and the native group that is now out of use."""
        with self._lock:
            self._require_alive()
            if self._running:
                raise DistBackendError("reconfigure: another thread is reconfiguring this group")
            if self._next is None or self._next.id not in ids:
                raise DistBackendError(
                    "reconfigure: the current handle of this process is not among the handles; "
                    "a handle serves one reconfiguration, even one that fails, so exchange new ones"
                )
            if self._failed:
                self._failed.close()
            meeting, old = self._next, self._calls
            self._next, self._running, self._failed = None, meeting, None
            self._calls = _Generation(Group.unformed(), old.rank(), old.size(), old._timeout)
            return meeting, old._group

    def _adopt(self, meeting: Meeting, group: Group, rank: int, size: int) -> None:
        with self._lock:
            meeting.require_open(rank)
            meeting.close()
            group.set_timeout(self._calls._timeout)
            self._calls, self._running = _Generation(group, rank, size, self._calls._timeout), None
            # PyTorch lists a group's ranks once, when it makes the group.
            listed = dist.distributed_c10d._world.pg_group_ranks
            if self in listed:
                listed[self] = {member: member for member in range(size)}

    def _require_alive(self) -> None:
        if self._is_destroyed:
            raise DistBackendError("this process group has been destroyed")


def _agree(group: Group, uuid: int, ids: list[str]) -> Call:
    """Checks that all ranks were given the same arguments. Once it ends, no rank watches this one's store."""
    own = torch.tensor([uuid, _handles.fingerprint(ids)], dtype=torch.int64, device="cpu")
    every = own.new_empty(len(ids), 2)
    call = group.collective("all_gather", [own], [every], c10d.AllgatherOptions())
    call.wait()
    call.settle()
    (first_uuid, first_handles), *others = every.tolist()
    for rank, (their_uuid, their_handles) in enumerate(others, start=1):
        if their_uuid != first_uuid:
            raise DistBackendError(f"rank {rank} has the uuid {their_uuid}, and rank 0 has {first_uuid}")
        if their_handles != first_handles:
            raise DistBackendError(f"rank {rank} was given other handles than rank 0")
    return call
