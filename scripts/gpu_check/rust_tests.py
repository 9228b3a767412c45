"""Runs the Rust test binaries, one test to a process."""

import re
import sys
from dataclasses import dataclass

from . import PACK, PROGRAMS
from .machine import Gpus
from .process import Ended
from .steps import Steps

ONE_RANK = "multiprocess::alone::the_library_runs_the_calls_of_one_rank"
TWO_RANKS = "multiprocess::library::results::two_ranks_sum"


@dataclass(frozen=True)
class LibraryFindings:
    was_used: bool
    why_not_two_ranks: str | None


def in_one_process(steps: Steps) -> bool:
    """Returns whether any test passed."""
    outcomes = [check(steps, test) for binary in ("device", "vendor") for test in tests_of(steps, binary)]
    return any(outcomes)


def in_processes(steps: Steps, gpus: Gpus) -> LibraryFindings:
    others = [test for test in tests_of(steps, "multiprocess") if test not in (ONE_RANK, TWO_RANKS)]
    has_run_one_rank = check(steps, ONE_RANK, gpus.why_no_library)
    two_ranks = try_two_ranks(steps, gpus)
    why_not_by_module = {"alone": gpus.why_no_library, "library": two_ranks.why_not_two_ranks}
    # The library's tests come last, because a fault that they share could use up the stage's time.
    for test in sorted(others, key=lambda test: "::library::" in test):
        check(steps, test, why_not_by_module.get(test.split("::")[1]))
    return LibraryFindings(has_run_one_rank or two_ranks.was_used, two_ranks.why_not_two_ranks)


def try_two_ranks(steps: Steps, gpus: Gpus) -> LibraryFindings:
    """If our simplest test fails on a shared GPU, tries the library alone to see which is at fault."""
    if not steps.is_due(TWO_RANKS, gpus.why_no_library):
        return LibraryFindings(False, gpus.why_no_library)
    ended = run(steps, TWO_RANKS)
    if ended.failure and gpus.count == 1:
        arguments = [gpus.vendor, gpus.driver_path, gpus.library_path]
        bare = steps.run(gpus.launch([sys.executable, PROGRAMS / "bare_library.py", *arguments]))
        if refusal := re.search(r"REFUSED: (.*)", bare.output):
            reason = f"{gpus.library_name} by itself cannot run two ranks on this GPU: {refusal[1]}"
            steps.report.skipped(TWO_RANKS, reason)
            return LibraryFindings(False, reason)
        steps.judge(f"two ranks of {gpus.library_name} without collectix", bare)
    return LibraryFindings(judge(steps, TWO_RANKS, ended), None)


def tests_of(steps: Steps, binary: str) -> list[str]:
    listing = steps.run([PACK / "bin" / binary, "--list"])
    names = re.findall(r"^(\S+): test$", listing.output, re.MULTILINE)
    if not names:
        steps.report.failed(binary, "it lists no tests", listing.output)
    return [f"{binary}::{name}" for name in names]


def check(steps: Steps, test: str, why_not: str | None = None) -> bool:
    return steps.is_due(test, why_not) and judge(steps, test, run(steps, test))


def run(steps: Steps, test: str) -> Ended:
    binary, _, name = test.partition("::")
    return steps.run([PACK / "bin" / binary, name, "--exact", "--include-ignored", "--nocapture", "--quiet"])


def judge(steps: Steps, test: str, ended: Ended) -> bool:
    """Rust's harness calls a skipped test passed, so the test says it in a line of its own (`rig::skip`)."""
    skip = re.search(r"SKIPPED: (.*)", ended.output)
    if skip and not ended.failure:
        steps.report.skipped(test, skip[1])
        return False
    return steps.judge(test, ended, expected=(" 1 passed;",))
