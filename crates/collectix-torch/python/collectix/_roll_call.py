"""`monitored_barrier`: every rank reports to rank 0, which answers with who was missing."""

import time
from datetime import timedelta

import torch
from torch.distributed import DistBackendError

from ._native import Call, Group

# PyTorch's tags are signed, so no program can use this one.
_TAG = 2**31
# Time for the verdict to be given and to travel, before any call of the library's own times out.
_OVERTIME = timedelta(seconds=5)


class RollCall:
    """Its errors begin with Gloo's words, which programs match on."""

    def __init__(self, group: Group, members: list[int], timeout: timedelta, wait_all_ranks: bool) -> None:
        self._group = group
        self._members = members
        self._timeout = timeout
        self._wait_all_ranks = wait_all_ranks
        self._is_missing = torch.zeros(len(members), dtype=torch.bool, device="cpu")

    def hold(self) -> None:
        """As rank 0."""
        group, others = self._group.with_timeout(self._timeout + _OVERTIME), range(1, len(self._members))
        deadline = time.monotonic() + self._timeout.total_seconds()
        reports = {rank: group.recv([], rank, _TAG) for rank in others}
        present = [rank for rank in others if _succeeds(reports[rank], deadline)]
        self._is_missing[sorted(set(others) - set(present))] = True
        for verdict in [group.send([self._is_missing], rank, _TAG) for rank in present]:
            _succeeds(verdict, deadline=None)
        if self._is_missing.any():
            # A rank that comes late must not pass, nor be taken for the next roll call's.
            group.abort()
            milliseconds = self._timeout // timedelta(milliseconds=1)
            summary = f"Rank {self._members[0]} timed out in monitoredBarrier after {milliseconds} ms"
            raise DistBackendError(f"{summary}: {self._blame()}")

    def answer(self, rank: int, group_timeout: timedelta) -> None:
        """As any other rank. Rank 0's time starts only when it comes, so this one waits longer."""
        group = self._group.with_timeout(max(self._timeout, group_timeout) + _OVERTIME)
        verdict = group.recv([self._is_missing], 0, _TAG)
        group.send([], 0, _TAG)
        verdict.wait()
        try:
            verdict.settle()
        except DistBackendError as error:
            why = str(error)
        else:
            if not self._is_missing.any():
                return
            why = self._blame()
        raise DistBackendError(
            f"Rank {self._members[rank]} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank {self._members[0]}: {why}"
        )

    def _blame(self) -> str:
        missing = [str(self._members[rank]) for rank in self._is_missing.nonzero().flatten().tolist()]
        who = f"Ranks {', '.join(missing)}" if self._wait_all_ranks else f"Rank {missing[0]}"
        return f"{who} failed to pass monitoredBarrier"


def _succeeds(call: Call, deadline: float | None) -> bool:
    # A timeout of zero would mean none.
    has_ended = call.wait(
        None if deadline is None else timedelta(seconds=max(deadline - time.monotonic(), 1e-6))
    )
    try:
        call.settle()
    except DistBackendError as error:
        raise DistBackendError(f"monitoredBarrier failed: {error}") from None
    return has_ended
