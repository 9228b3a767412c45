"""Reconfigure handles. Each holds a unique id, which is a secret, so no error quotes one."""

import hashlib

from torch.distributed import DistBackendError

from ._native import Meeting

_PREFIX = "collectix:"


def handle_of(meeting: Meeting) -> str:
    return _PREFIX + meeting.id


def ids_by_rank(handles: list[str] | set[str]) -> list[str]:
    """A list gives the ranks by position. A set is sorted, so that every process finds the same order."""
    ordered = handles if isinstance(handles, list) else sorted(handles)
    if not ordered:
        raise DistBackendError("reconfigure: there are no handles, and a group needs at least one")
    ranks: dict[str, int] = {}
    for rank, handle in enumerate(ordered):
        id = handle.removeprefix(_PREFIX)
        if id == handle:
            raise DistBackendError(f"reconfigure: handle {rank} does not come from a collectix group")
        if not Meeting.is_id(id):
            raise DistBackendError(f"reconfigure: handle {rank} is damaged or cut short")
        if ranks.setdefault(id, rank) != rank:
            raise DistBackendError(f"reconfigure: handles {ranks[id]} and {rank} are the same")
    return list(ranks)


def fingerprint(ids: list[str]) -> int:
    """A signed 64-bit number that tells one list from another."""
    return int.from_bytes(hashlib.sha256(" ".join(ids).encode()).digest()[:8], "little", signed=True)
