"""Kills the replicas of a torchft job at random, and measures what that costs the survivors.

Four processes train a small model in steps of about 50 ms. Once two steps have been committed since the last
kill, and at least two processes hold the state, a random process gets SIGKILL at a random moment of a step.
It is restarted at once, as a fork of this process, which has already imported PyTorch.

torchft's timeouts are far shorter than its defaults, since a survivor's stall is mostly a wait for one.
Run this on Linux, with the backend and torchft_requirements.txt installed. Everything stays on loopback.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import select
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

# By default torchft writes several lines for every step.
os.environ.setdefault("RUST_LOG", "error")
os.environ.update(OMP_NUM_THREADS="1", COLLECTIX_DUMP_DIR="off")
import torchft_loopback as loopback
from torchft_replica import REPORT, Attempt, Settings, preload, train

sys.path.append(str(Path(__file__).resolve().parent.parent))
from stalls import gaps, stalls

REPLICAS = 4
STEPS_BETWEEN_KILLS = 2
CALM_STEPS = 40
# The run fails if the job takes longer than this to be ready for the next kill.
PATIENCE_S = 60


class Kill(NamedTuple):
    time: float
    # The job's latest committed step.
    step: int
    # The other processes that held the state.
    survivors: set[int]


def fork(log: Path, body: Callable[[], None]) -> BaseProcess:
    def logged() -> None:
        with log.open("a") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        body()

    process = multiprocessing.get_context("fork").Process(target=logged, daemon=True)
    process.start()
    return process


@contextlib.contextmanager
def lighthouse(options: argparse.Namespace) -> Iterator[str]:
    """Gives the URL. The server has its own process, since this one must have no threads when it forks."""

    def serve(address: Connection) -> None:
        _server, url = loopback.start_lighthouse(
            min_replicas=1,
            quorum_tick_ms=5,
            join_timeout_ms=options.join_timeout_ms,
            heartbeat_timeout_ms=options.heartbeat_timeout_ms,
        )
        address.send(url)
        signal.pause()

    ours, theirs = multiprocessing.Pipe()
    process = fork(options.log, lambda: serve(theirs))
    try:
        if not ours.poll(PATIENCE_S):
            sys.exit("the Lighthouse did not start; --log FILE keeps its output")
        yield ours.recv()
    finally:
        process.kill()
        process.join()


class Job:
    """The replicas, and all that they have reported."""

    def __init__(self, settings: Settings, log: Path) -> None:
        self.attempts: list[Attempt] = []
        # The live processes that have committed a step, and so hold the state.
        self.holders: set[int] = set()
        self.step = 0
        self.crashes = 0
        self._settings, self._log = settings, log
        self._reader, self._writer = os.pipe()
        preload(settings)
        self._replicas = [self._start(slot) for slot in range(REPLICAS)]

    def follow(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not is_done():
            if time.monotonic() > deadline:
                sys.exit(f"the job is stuck at step {self.step}; --log FILE keeps the replicas' output")
            self._collect(0.1)

    def advance(self, step: int, holders: int) -> None:
        self.follow(lambda: self.step >= step and len(self.holders) >= holders)

    def kill(self, slot: int) -> Kill:
        self._collect(0)
        kill = Kill(time.monotonic(), self.step, self.holders - {self._replicas[slot].pid})
        self._replace(slot)
        return kill

    def stop(self) -> None:
        for replica in self._replicas:
            replica.kill()
        for replica in self._replicas:
            replica.join()

    def _collect(self, wait: float) -> None:
        if select.select([self._reader], [], [], wait)[0]:
            live = {replica.pid for replica in self._replicas}
            for attempt in map(Attempt._make, REPORT.iter_unpack(os.read(self._reader, 1024 * REPORT.size))):
                self.attempts.append(attempt)
                if attempt.is_committed and attempt.step >= self.step:
                    self.step = attempt.step
                    self.holders |= {attempt.pid} & live
        for slot, replica in enumerate(self._replicas):
            if not replica.is_alive():
                self.crashes += 1
                self._replace(slot)

    def _replace(self, slot: int) -> None:
        old = self._replicas[slot]
        old.kill()
        self.holders -= {old.pid}
        self._replicas[slot] = self._start(slot)

    def _start(self, slot: int) -> BaseProcess:
        return fork(self._log, lambda: train(self._settings, slot, self._writer))


def commit_times(attempts: list[Attempt]) -> dict[int, list[float]]:
    """For each process, when its committed steps ended."""
    times = defaultdict(list)
    for attempt in attempts:
        if attempt.is_committed:
            times[attempt.pid].append(attempt.ended)
    return times


def usual_step(job: Job) -> float:
    """The median time of a step with all replicas present and no kills."""
    job.advance(1, REPLICAS)
    first = len(job.attempts)
    job.advance(job.step + CALM_STEPS, REPLICAS)
    return statistics.median(
        gap for times in commit_times(job.attempts[first:]).values() for gap in gaps(times)
    )


def disturb(job: Job, options: argparse.Namespace, usual: float) -> list[Kill]:
    chance, kills = random.Random(options.seed), []
    for _ in range(options.kills):
        time.sleep(chance.uniform(0, usual))
        kills.append(job.kill(chance.randrange(REPLICAS)))
        job.advance(kills[-1].step + STEPS_BETWEEN_KILLS, holders=2)
    return kills


def end_alike(job: Job) -> bool:
    """Waits for a step that all replicas commit, and returns whether their weights are then the same."""
    first = len(job.attempts)

    def weights_of_all() -> list[int]:
        by_step = defaultdict(list)
        for attempt in job.attempts[first:]:
            if attempt.is_committed:
                by_step[attempt.step].append(attempt.weights)
        return next((weights for weights in by_step.values() if len(weights) == REPLICAS), [])

    job.follow(lambda: bool(weights_of_all()))
    return len(set(weights_of_all())) == 1


def report(attempts: list[Attempt], kills: list[Kill], usual: float) -> None:
    commits = commit_times(attempts)
    # A process counts as a survivor from the time that it holds the state.
    held_since = {pid: max(times[0], kills[0].time) for pid, times in commits.items()}
    tried = [attempt for attempt in attempts if attempt.ended > held_since.get(attempt.pid, math.inf)]
    committed = sum(attempt.is_committed for attempt in tried)
    to_next, longest = stalls(kills, commits)
    steps = [later.step - earlier.step for earlier, later in itertools.pairwise(kills)]

    def less_a_step(times: list[float]) -> str:
        median, worst = statistics.median(times) - usual, max(times) - usual
        return f"median {1000 * median:.0f} ms, worst {1000 * worst:.0f} ms"

    show("usual step", f"{1000 * usual:.0f} ms")
    show("committed on survivors", f"{committed / len(tried):.1%} ({committed} of {len(tried)})")
    show("stall to the next commit", less_a_step(to_next))
    show("longest stall of a kill", less_a_step(longest))
    show("steps between kills", f"mean {statistics.mean(steps):.1f}, from {min(steps)} to {max(steps)}")
    show("time between kills", f"mean {1000 * statistics.mean(gaps([kill.time for kill in kills])):.0f} ms")
    show("survivors with the state", f"mean {statistics.mean(len(kill.survivors) for kill in kills):.1f}")


def show(name: str, figures: str) -> None:
    print(f"{name:26}{figures}")


def busy_seconds() -> tuple[float, float]:
    """The processor time so far of the whole machine, and of this process with its children that ended."""
    user, nice, system, _idle, _iowait, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK"), sum(os.times()[:4])


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backend", choices=["gloo", "collectix"], required=True)
    add("--kills", type=int, default=40, help="default: %(default)s")
    add("--seed", type=int, default=0, help="chooses the victims and the moments")
    add("--timeout-ms", type=int, default=100, help="of collectives, connections and healing (%(default)s)")
    add("--heartbeat-timeout-ms", type=int, default=100, help="until a replica counts as dead (%(default)s)")
    add("--join-timeout-ms", type=int, default=1000, help="for a quorum's live stragglers (%(default)s)")
    add("--log", type=Path, default=Path(os.devnull), help="a file for the output of torchft")
    options = parser.parse_args()
    if options.kills < 2:
        parser.error("--kills must be at least 2")
    if min(options.timeout_ms, options.heartbeat_timeout_ms, options.join_timeout_ms) <= 0:
        parser.error("every timeout must be positive")
    return options


def main() -> None:
    options = arguments()
    # Ends the replicas too, by way of the `finally` clauses.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    began, busy_before = time.monotonic(), busy_seconds()
    with lighthouse(options) as url:
        timeout = timedelta(milliseconds=options.timeout_ms)
        heartbeat_interval = timedelta(milliseconds=options.heartbeat_timeout_ms / 5)
        job = Job(Settings(options.backend, url, timeout, heartbeat_interval), options.log)
        try:
            usual = usual_step(job)
            kills = disturb(job, options, usual)
            attempts = list(job.attempts)
            is_alike = end_alike(job)
        finally:
            job.stop()
    elapsed = time.monotonic() - began
    busy = zip(busy_before, busy_seconds(), strict=True)
    machine, own = ((after - before) / elapsed for before, after in busy)
    print(f"torchft on {options.backend}: {len(kills)} kills, seed {options.seed}, {elapsed:.0f} s")
    report(attempts, kills, usual)
    show("crashes other than kills", str(job.crashes))
    show("busy cores", f"{machine:.2f} of {os.cpu_count()}, of which this job {own:.2f}")
    if not is_alike:
        sys.exit("the replicas ended with different weights")


if __name__ == "__main__":
    main()
