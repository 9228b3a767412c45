"""For how long leaving a group may wait."""

import inspect
from datetime import timedelta

# For collectives that nobody has waited for, which the other ranks may need.
_PATIENCE = timedelta(seconds=5)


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
