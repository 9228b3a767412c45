"""Prints each step's outcome as it is known, and a summary at the end."""

import re
import textwrap
import time
from collections import Counter

# How much of a failed step's output is shown. The log has all of it.
TAIL_LINES = 20
# Blank lines, and what Rust's harness prints around each rank's message.
NOISE = re.compile(
    r"\s*$|running 1 test|failures:|test result:|note: |stack backtrace:|\s*\w+(::\w+)+( --- FAILED)?$"
)


class Report:
    def __init__(self) -> None:
        self.start = time.monotonic()
        self.passes = 0
        self.failures: list[str] = []
        self.skips_by_reason: Counter[str] = Counter()

    def passed(self, name: str, seconds: float) -> None:
        self.passes += 1
        print(f"passed   {name} ({seconds:.1f} s)")

    def failed(self, name: str, reason: str, output: str = "") -> None:
        self.failures.append(f"{name}: {reason}")
        print(f"FAILED   {name}: {reason}")
        lines = [line for line in output.splitlines() if not NOISE.match(line)]
        for line in lines[-TAIL_LINES:]:
            print(f"         | {line[:300]}")

    def skipped(self, name: str, reason: str) -> None:
        self.count_skip(reason)
        print(f"skipped  {name}: {reason}")

    def count_skip(self, reason: str) -> None:
        self.skips_by_reason[reason] += 1

    def conclude(self) -> bool:
        """Prints the summary, and returns whether the check has passed."""
        print("\n== Summary")
        for reason, count in self.skips_by_reason.items():
            print(f"{count} skipped: {reason}")
        for failure in self.failures:
            print(textwrap.shorten(f"FAILED {failure}", 400))
        skips = self.skips_by_reason.total()
        seconds = time.monotonic() - self.start
        counts = f"{self.passes} passed, {len(self.failures)} failed, {skips} skipped"
        print(f"check-gpu: {counts} in {seconds:.0f} s")
        return not self.failures
