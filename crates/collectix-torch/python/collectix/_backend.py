"""Attaches to PyTorch 2.16 and later, as a `Backend` inside PyTorch's own `ProcessGroup`.

Calls pass through PyTorch's dispatcher, so its flight recorder, hooks and mixed backends all work.
"""

from __future__ import annotations

from datetime import timedelta

from torch._C import _distributed_c10d as c10d

from ._calls import Calls
from ._native import Group
from ._wrapped_work import forward_status_methods


class Backend(Calls, c10d.Backend):
    supports_shrinking = True

    def __init__(self, group: Group, rank: int, members: list[int], timeout: timedelta) -> None:
        c10d.Backend.__init__(self, rank, len(members))
        Calls.__init__(self, group, rank, members, timeout)

    def split(self, store: c10d.Store, ranks: list[int], opts: c10d.Backend.Options) -> Backend | None:
        return self._among(ranks, opts._timeout) if self._rank in ranks else None

    def shrink(
        self, excluded: list[int], flags: int = 0, opts: c10d.Backend.Options | None = None
    ) -> Backend:
        survivors = [rank for rank in range(len(self._members)) if rank not in excluded]
        return self._among(survivors, opts._timeout if opts else self._timeout)

    def getBackendName(self) -> str:
        return "collectix"

    def _among(self, ranks: list[int], timeout: timedelta) -> Backend:
        group, members = self.subgroup(ranks, timeout)
        return Backend(group, ranks.index(self._rank), members, timeout)


def attach(group: Group, rank: int, members: list[int], timeout: timedelta, _store: c10d.Store) -> Backend:
    forward_status_methods()
    return Backend(group, rank, members, timeout)
