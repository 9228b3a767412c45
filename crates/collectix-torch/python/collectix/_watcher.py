"""Background threads that conclude the works which nobody waits for. The first starts on first use.

One thread at a time leads: it takes a task, passes the lead on, and does the task. The next leader lets it
finish first, unless that takes long, since a future's callback may be waiting for another future.
"""

from __future__ import annotations

import atexit
import itertools
import os
import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from ._native import Inbox, count_interrupts

if TYPE_CHECKING:
    from ._work import Work

_INTERRUPT_INTERVAL = timedelta(milliseconds=100)
_CALLBACK_PATIENCE_S = 0.002
_EXIT_PATIENCE_S = 5.0


class _Watcher:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self._keys = itertools.count()
        # Each with the number of Ctrl-Cs that came before it.
        self._pending: dict[int, tuple[Work, int]] = {}

        self._lead = threading.Lock()
        self._interrupts = 0
        self._last_task: threading.Event | None = None

        self._staffing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._free_threads = 0
        self._is_closed = False

    def watch(self, work: Work) -> None:
        with self._staffing:
            if not self._is_closed:
                self._staff()
                key = next(self._keys)
                self._pending[key] = work, _count_interrupts()
                self._inbox.watch(work.call, key)
                return
        work.call.wait()
        work.conclude()

    def close(self) -> None:
        """A thread that is within PyTorch when the interpreter shuts down would abort the process."""
        with self._staffing:
            self._is_closed = True
        self._inbox.rouse()
        _disown_futures([work for work, _ in self._pending.copy().values()], "the process is exiting")
        for thread in self._threads:
            thread.join(_EXIT_PATIENCE_S)

    def _staff(self) -> None:
        if not self._free_threads and not self._is_closed:
            thread = threading.Thread(target=self._serve, name="collectix-watcher", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._free_threads += 1

    def _serve(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._lead:
            if self._last_task:
                self._last_task.wait(_CALLBACK_PATIENCE_S)
            task = self._next_task()
            if task is None:
                return False
            self._last_task = done = threading.Event()
            with self._staffing:
                self._free_threads -= 1
                self._staff()
        task()
        with self._staffing:
            self._free_threads += 1
        done.set()
        return True

    def _next_task(self) -> Callable[[], None] | None:
        while not self._is_closed:
            # PyTorch's own wait for a future, as in DDP's backward pass, ends on a failure but on no signal.
            if self._pending and (interrupts := _count_interrupts()) > self._interrupts:
                self._interrupts = interrupts
                works = [work for work, earlier in self._pending.copy().values() if earlier < interrupts]
                return partial(_disown_futures, works, "the wait was interrupted by Ctrl-C; the call goes on")
            key = self._inbox.next(_INTERRUPT_INTERVAL)
            if key in self._pending:
                return self._pending.pop(key)[0].conclude
        return None


def _count_interrupts() -> int:
    """A program with a handler of its own may well mean to carry on."""
    return count_interrupts(signal.getsignal(signal.SIGINT) is signal.default_int_handler)


def _disown_futures(works: list[Work], why: str) -> None:
    # Latest first, since an earlier one's callback may wait for a later one.
    for work in reversed(works):
        work.disown_future(why)


def watch(work: Work) -> None:
    _watcher.watch(work)


def _replace_in_child() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
atexit.register(lambda: _watcher.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_in_child)
