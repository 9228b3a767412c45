"""Leaving groups: for how long that may wait, and those that the program never destroys."""

from __future__ import annotations

import inspect
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._calls import Calls

# For collectives that nobody has waited for, which the other ranks may need.
_PATIENCE = timedelta(seconds=5)


class _OpenGroups:
    """Leaves them when the interpreter frees this module, which is after all of the program's exit handlers.

    PyTorch may never free a backend. The other ranks would then take this one for dead, rather than finished.
    """

    def __init__(self) -> None:
        self.backends: weakref.WeakSet[Calls] = weakref.WeakSet()
        self._no_time = timedelta(0)

    def __del__(self) -> None:
        for backend in list(self.backends):
            backend._group.leave(self._no_time)


_open_groups = _OpenGroups()


def leave_at_exit(backend: Calls) -> None:
    _open_groups.backends.add(backend)


def patience() -> timedelta:
    """None at all in a signal handler, since the sender of the signal is likely to kill the process soon."""
    return timedelta(0) if _is_in_signal_handler() else _PATIENCE


def _is_in_signal_handler() -> bool:
    """Python passes a handler the frame that it interrupted, which is also the handler's caller."""
    frame = inspect.currentframe()
    while frame and frame.f_back:
        names, more, _, values = inspect.getargvalues(frame)
        arguments = [values.get(name) for name in names]
        if more and isinstance(values.get(more), tuple):
            arguments += values[more]
        if any(argument is frame.f_back for argument in arguments):
            return True
        frame = frame.f_back
    return False
