"""Tells a recording when the program waits for a future. That wait is in C++, where it cannot be seen."""

import os

import torch

from ._native import Call

IS_ON = bool(os.environ.get("COLLECTIX_RECORD"))


def note_future(call: Call) -> None:
    """A future that is taken in a backward pass, as DDP's are, is waited for when that pass ends.

    Any other is taken to be waited for at once.
    """
    if torch._C._current_graph_task_id() == -1:
        call.note_wait()
    else:
        # DDP queues its own wait after its last bucket has left, so this comes before that.
        torch.autograd.Variable._execution_engine.queue_callback(call.note_wait)
