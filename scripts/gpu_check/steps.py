"""Runs the steps within the time that their stage has, and logs their output."""

import re
import shlex
import time
from collections.abc import Mapping
from typing import TextIO

from . import process
from .process import Command, Ended
from .report import Report

# Longer than the tests' own timeout of 30 s, whose error says more than a kill does.
LIMIT_SECONDS = 40


class Steps:
    def __init__(self, report: Report, log: TextIO, only: re.Pattern[str], patience: float) -> None:
        self.report = report
        # Set for every step.
        self.variables = {"COLLECTIX_DUMP_DIR": "off", "RUST_BACKTRACE": "0"}
        self._log, self._only, self._patience = log, only, patience
        self._deadline, self._step_limit = report.start, 0.0

    def begin(self, stage: str, *, ends_by: float, step_limit: float = LIMIT_SECONDS) -> None:
        print(f"\n== {stage}")
        self._deadline = self.report.start + ends_by * self._patience
        self._step_limit = step_limit * self._patience

    def run(self, command: Command, variables: Mapping[str, str] | None = None) -> Ended:
        """Runs a command without reporting it."""
        limit = min(self._step_limit, max(self._seconds_left(), 1))
        ended = process.run(command, {**self.variables, **(variables or {})}, limit)
        print(f"$ {shlex.join(map(str, command))}", ended.output, sep="\n", file=self._log, flush=True)
        return ended

    def is_due(self, name: str, why_not: str | None = None) -> bool:
        """Whether a step should run. If not, it has been reported."""
        if not self._only.search(name):
            self.report.count_skip("--only leaves it out")
            return False
        if why_not:
            self.report.skipped(name, why_not)
            return False
        if self._seconds_left() <= 0:
            self.report.failed(name, "it never ran, because earlier steps had used up its stage's time")
            return False
        return True

    def judge(self, name: str, ended: Ended, *, expected: tuple[str, ...] = ()) -> bool:
        """Reports a step, which passes if it exited with status 0 and printed all that is expected."""
        missing = next((f"it never printed `{text}`" for text in expected if text not in ended.output), None)
        if reason := ended.failure or missing:
            self.report.failed(name, reason, ended.output)
        else:
            self.report.passed(name, ended.seconds)
        return not reason

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()
