"""Checks collectix on this machine's GPUs, and prints what passed, failed and was skipped."""

import argparse
import gzip
import os
import re
import signal
import sys
from pathlib import Path

from . import PACK, machine, pytorch, rust_tests, timing
from .report import Report
from .steps import Steps


def unpack_programs() -> None:
    """The programs travel compressed, to keep the folder small."""
    for packed in PACK.glob("bin/*.gz"):
        program = packed.with_suffix("")
        program.write_bytes(gzip.decompress(packed.read_bytes()))
        program.chmod(0o755)
        packed.unlink()


def check(steps: Steps, most_bytes: int) -> None:
    """Each stage ends by a fixed second of the run, so that hangs in one leave time for the next."""
    steps.begin("The machine", ends_by=30)
    gpus = machine.survey(steps)
    if gpus is None:
        return

    steps.begin("Ranks in one process", ends_by=140)
    has_used_driver = rust_tests.in_one_process(steps)
    steps.begin("Ranks in processes of their own", ends_by=270)
    library = rust_tests.in_processes(steps, gpus)
    # Importing PyTorch from a cold disk can take half a minute.
    steps.begin("PyTorch", ends_by=390, step_limit=70)
    why_no_torch = pytorch.check(steps, gpus, library.why_not_two_ranks)
    steps.begin("Timing", ends_by=450)
    timing.measure(steps, gpus, most_bytes, library.why_not_two_ranks, why_no_torch)

    if not has_used_driver:
        steps.report.failed("the driver", "it is present and unused: no device test passed")
    if gpus.has_library and not library.was_used:
        reason = gpus.why_no_library or "no test of it passed"
        steps.report.failed(gpus.library_name, f"it is present and unused: {reason}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--log", metavar="FILE", default=os.devnull, help="write every step's output there")
    parser.add_argument(
        "--only", metavar="REGEX", type=re.compile, default="", help="skip the steps whose names do not match"
    )
    parser.add_argument(
        "--patience",
        metavar="FACTOR",
        type=float,
        default=1,
        help="multiply every time limit, for a dev build",
    )
    parser.add_argument(
        "--most-bytes", metavar="N", type=int, default=max(timing.SIZES), help="time no larger calls"
    )
    options = parser.parse_args()
    # An exception, unlike the default action, also ends the running step.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    print("collectix", (PACK / "BUILD").read_text().strip())
    unpack_programs()
    report = Report()
    with Path(options.log).open("w") as log:
        check(Steps(report, log, options.only, options.patience), options.most_bytes)
    return 0 if report.conclude() else 1


sys.exit(main())
