"""Background threads that conclude the works which nobody waits for. The first starts on first use.

One thread leads, and another stands by in case a future's callback blocks. `Watchlist` chooses the leader.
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

from ._native import Watchlist, count_interrupts

if TYPE_CHECKING:
    from ._work import Work

_INTERRUPT_INTERVAL = timedelta(milliseconds=100)
_EXIT_PATIENCE_S = 5.0


class _Watcher:
    def __init__(self) -> None:
        self._list = Watchlist()
        self._keys = itertools.count()
        self._pending: dict[int, Work] = {}
        # For each work that is urgent, the number of Ctrl-Cs that came before it.
        self._earlier_interrupts: dict[int, int] = {}
        self._interrupts = 0

        self._staffing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._free_threads = 0
        self._is_closed = False

    def watch(self, work: Work, is_urgent: bool) -> None:
        """A work that is not urgent may be concluded some milliseconds late, which spares a wake-up."""
        with self._staffing:
            if not self._is_closed:
                self._staff()
                if work.watch_key is None:
                    work.watch_key = next(self._keys)
                self._pending[work.watch_key] = work
                if is_urgent:
                    self._earlier_interrupts[work.watch_key] = _count_interrupts()
                self._list.watch(work.call, work.watch_key, is_urgent)
                return
        if is_urgent or work.is_unchecked:
            work.call.wait()
            work.conclude()

    def forget(self, work: Work) -> None:
        if work.watch_key is not None:
            self._pending.pop(work.watch_key, None)
            self._earlier_interrupts.pop(work.watch_key, None)
            self._list.forget(work.watch_key)

    def close(self) -> None:
        """A thread that is within PyTorch when the interpreter shuts down would abort the process."""
        with self._staffing:
            self._is_closed = True
        self._list.close()
        self._disown_futures(list(self._earlier_interrupts), "the process is exiting")
        for thread in self._threads:
            thread.join(_EXIT_PATIENCE_S)
        # The program has waited for these calls on a stream, so the other ranks may count on their end.
        for work in [work for work in self._pending.copy().values() if work.is_unchecked]:
            work.call.wait()
            work.conclude()

    def _staff(self) -> None:
        if not self._free_threads and not self._is_closed:
            thread = threading.Thread(target=self._serve, name="collectix-watcher", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._free_threads += 1

    def _serve(self) -> None:
        while not self._is_closed:
            for task in self._next_tasks():
                with self._staffing:
                    self._free_threads -= 1
                    self._staff()
                self._list.step_away()
                task()
                with self._staffing:
                    self._free_threads += 1
                del task

    def _next_tasks(self) -> list[Callable[[], None]]:
        key = self._list.next(_INTERRUPT_INTERVAL)
        tasks: list[Callable[[], None]] = []
        # PyTorch's own wait for a future, as in DDP's backward pass, ends on a failure but on no signal.
        if self._earlier_interrupts and (interrupts := _count_interrupts()) > self._interrupts:
            self._interrupts = interrupts
            keys = [key for key, earlier in self._earlier_interrupts.copy().items() if earlier < interrupts]
            tasks.append(
                partial(self._disown_futures, keys, "the wait was interrupted by Ctrl-C; the call goes on")
            )
        if key is not None and (work := self._pending.get(key)):
            tasks.append(work.conclude)
        return tasks

    def _disown_futures(self, keys: list[int], why: str) -> None:
        # Latest first, since an earlier one's callback may wait for a later one.
        for key in reversed(keys):
            if work := self._pending.get(key):
                work.disown_future(why)


def _count_interrupts() -> int:
    """A program with a handler of its own may well mean to carry on."""
    return count_interrupts(signal.getsignal(signal.SIGINT) is signal.default_int_handler)


def watch(work: Work, is_urgent: bool) -> None:
    _watcher.watch(work, is_urgent)


def forget(work: Work) -> None:
    _watcher.forget(work)


def _replace_in_child() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
atexit.register(lambda: _watcher.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_in_child)
