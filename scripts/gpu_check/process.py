"""Runs a command under a time limit, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

# How long a launcher has to end its ranks, which are in process groups of their own.
GRACE_SECONDS = 2


@dataclass(frozen=True)
class Ended:
    # None if the command ran into its time limit.
    status: int | None
    output: str
    seconds: float

    @property
    def failure(self) -> str | None:
        if self.status is None:
            return f"it was stopped at its time limit, after {self.seconds:.0f} s"
        if self.status < 0:
            return f"it was killed by signal {-self.status}"
        return f"it exited with status {self.status}" if self.status else None


def run(command: Command, variables: Mapping[str, str], limit: float) -> Ended:
    start = time.monotonic()
    # A pipe would not end while a stray process held it open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Ended(127, str(error), 0)
        try:
            status = wait(process, limit)
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
                # Even a killed process may not end while it is inside the driver.
                wait(process, GRACE_SECONDS)
        output.seek(0)
        return Ended(status, output.read(), time.monotonic() - start)


def wait(process: subprocess.Popen[bytes], limit: float) -> int | None:
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
