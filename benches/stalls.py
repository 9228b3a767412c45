"""The measure of a stall that the benchmarks of kills share, so that their figures can be compared."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol


class Kill(Protocol):
    @property
    def time(self) -> float: ...
    @property
    def survivors(self) -> Iterable[int]: ...


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def stalls(kills: Sequence[Kill], commits: Mapping[int, list[float]]) -> tuple[list[float], list[float]]:
    """For each kill and survivor: the time to its next commit, and its longest step until the next kill.

    Only the second list shows a kill that delays a later step, or the admission of the replacement.
    """
    to_next, longest = [], []
    for kill, end in zip(kills, [*(kill.time for kill in kills[1:]), math.inf], strict=True):
        for times in (commits[survivor] for survivor in kill.survivors):
            before, after = [it for it in times if it <= kill.time], [it for it in times if it > kill.time]
            if before and after:
                to_next.append(after[0] - kill.time)
                longest.append(max(gaps([before[-1], after[0], *(it for it in after[1:] if it <= end)])))
    return to_next, longest
