"""Kills the ranks of the `elastic` example at random, and measures what that costs the survivors.

Four processes train in three network namespaces, and meet at a file. Once two steps have been committed since
the last kill, and at least two processes hold the state, a random process gets SIGKILL at a random moment of
a step. Another is started at once in its namespace. `peers/torchft_kills.py` does the same to torchft.

The run fails if two processes ever have different weights after one step, if a process ends by itself, or if
the job stands still. It needs Linux and root.
"""

import argparse
import contextlib
import itertools
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stalls import gaps, stalls

# The namespace of each process. The first two share memory.
HOSTS = [0, 0, 1, 2]
STEPS_BETWEEN_KILLS = 2
CALM_STEPS = 40
PATIENCE_S = 60


class Commit(NamedTuple):
    step: int
    time: float
    weights: str


class Kill(NamedTuple):
    time: float
    # The job's latest committed step.
    step: int
    # The other processes that held the state.
    survivors: set[int]
    is_rank_0: bool
    # The victim had yet to commit a step, and so was starting or joining.
    is_newcomer: bool


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextlib.contextmanager
def namespaces() -> Iterator[list[str]]:
    """Hosts on a switch, which is a namespace too, so that the machine's own network is untouched."""
    switch, *hosts = (f"collectix-{os.getpid()}-{name}" for name in ["switch", *sorted(set(HOSTS))])
    with contextlib.ExitStack() as stack:
        for name in [switch, *hosts]:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add br0 up type bridge")
        for index, host in enumerate(hosts):
            ip(f"-n {switch} link add port{index} type veth peer name eth0 netns {host}")
            ip(f"-n {switch} link set port{index} master br0 up")
            ip(f"-n {host} address add 192.0.2.{index + 1}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
            ip(f"-n {host} link set lo up")
        yield hosts


class Job:
    """The processes, and all that they have reported. A process is known by the order in which it started."""

    def __init__(self, command: list[str], hosts: list[str], folder: str) -> None:
        self.commits: dict[int, list[Commit]] = defaultdict(list)
        self.step = 0
        self._command, self._hosts = command, hosts
        self._environment = os.environ | {
            "COLLECTIX_STORE": f"file://{folder}/store",
            "COLLECTIX_TOKEN": os.urandom(16).hex(),
            "COLLECTIX_DUMP_DIR": f"{folder}/records",
        }
        self._serials = itertools.count()
        self._slots = [
            self._start(slot, {"RANK": str(slot), "WORLD_SIZE": str(len(HOSTS))})
            for slot in range(len(HOSTS))
        ]

    def living(self) -> set[int]:
        return {serial for serial, _ in self._slots}

    def holders(self) -> set[int]:
        return {serial for serial in self.living() if self.commits[serial]}

    def follow(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not is_done():
            if time.monotonic() > deadline:
                sys.exit(f"the job is stuck at step {self.step}")
            self._collect(0.1)

    def advance(self, step: int, holders: int) -> None:
        self.follow(lambda: self.step >= step and len(self.holders()) >= holders)

    def kill(self, slot: int) -> Kill:
        self._collect(0)
        (victim, process), holders = self._slots[slot], self.holders()
        oldest = min(holders, key=lambda serial: (self.commits[serial][0].step, serial))
        kill = Kill(time.time(), self.step, holders - {victim}, victim == oldest, victim not in holders)
        process.kill()
        self._slots[slot] = self._start(slot, {"COLLECTIX_JOIN_RUNNING": "1"})
        process.communicate()
        # The last step of a process may have been decided by itself alone, and have died with it.
        del self.commits[victim][-1:]
        return kill

    def stop(self) -> None:
        for _, process in self._slots:
            process.kill()
        for _, process in self._slots:
            process.communicate()

    def _start(self, slot: int, variables: dict[str, str]) -> tuple[int, subprocess.Popen[bytes]]:
        # Unlike `ip netns exec`, this mounts nothing, and so adds little to the time of a restart.
        enter = ["nsenter", f"--net=/run/netns/{self._hosts[HOSTS[slot]]}"]
        process = subprocess.Popen(
            [*enter, *self._command], env=self._environment | variables, stdout=subprocess.PIPE, bufsize=0
        )
        return next(self._serials), process

    def _collect(self, wait: float) -> None:
        outputs = {process.stdout: serial for serial, process in self._slots if process.stdout}
        for output in select.select(list(outputs), [], [], wait)[0]:
            # Each line is one write, and this takes all that the pipe holds.
            lines = os.read(output.fileno(), 1 << 20).decode().splitlines()
            if not lines:
                sys.exit(f"process {outputs[output]} has ended by itself, at step {self.step}")
            for words in (line.split() for line in lines if line.startswith("step ")):
                self.commits[outputs[output]].append(Commit(int(words[1]), int(words[5]) / 1000, words[7]))
                self.step = max(self.step, int(words[1]))


def usual_step(job: Job) -> float:
    """The median time of a step with all processes present and no kills."""
    job.advance(CALM_STEPS, len(HOSTS))
    return statistics.median(gap for own in job.commits.values() for gap in gaps([it.time for it in own]))


def disturb(job: Job, options: argparse.Namespace, usual: float) -> list[Kill]:
    chance, kills = random.Random(options.seed), []
    for _ in range(options.kills):
        time.sleep(chance.uniform(0, usual))
        kills.append(job.kill(chance.randrange(len(HOSTS))))
        job.advance(kills[-1].step + STEPS_BETWEEN_KILLS, holders=2)
    job.advance(0, len(HOSTS))
    last = job.step + 1
    job.follow(lambda: all(job.commits[serial][-1].step >= last for serial in job.living()))
    return kills


def check_weights(commits: dict[int, list[Commit]]) -> None:
    weights: dict[int, str] = {}
    for commit in itertools.chain(*commits.values()):
        if weights.setdefault(commit.step, commit.weights) != commit.weights:
            sys.exit(f"the processes have different weights after step {commit.step}")


def report(commits: dict[int, list[Commit]], kills: list[Kill], usual: float) -> None:
    # Each line follows one pass over a batch. A step that was discarded would not advance the number.
    tried = [
        later.step == earlier.step + 1
        for own in commits.values()
        for earlier, later in itertools.pairwise(own)
        if later.time > kills[0].time
    ]
    to_next, longest = stalls(kills, {serial: [it.time for it in own] for serial, own in commits.items()})
    steps = [later.step - earlier.step for earlier, later in itertools.pairwise(kills)]

    def less_a_step(times: list[float]) -> str:
        median, worst = statistics.median(times) - usual, max(times) - usual
        return f"median {1000 * median:.0f} ms, worst {1000 * worst:.0f} ms"

    first, newcomers = sum(kill.is_rank_0 for kill in kills), sum(kill.is_newcomer for kill in kills)
    for name, figures in {
        "kills": f"{len(kills)}, of which {first} of rank 0 and {newcomers} before a first step",
        "usual step": f"{1000 * usual:.0f} ms",
        "committed on survivors": f"{statistics.mean(tried):.1%} ({sum(tried)} of {len(tried)})",
        "stall to the next commit": less_a_step(to_next),
        "longest stall of a kill": less_a_step(longest),
        "steps between kills": f"mean {statistics.mean(steps):.1f}, from {min(steps)} to {max(steps)}",
        "survivors with the state": f"mean {statistics.mean(len(kill.survivors) for kill in kills):.1f}",
        "weights": "the same on every process after every step",
    }.items():
        print(f"{name:26}{figures}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the moments")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the built example, and any arguments for it"
    )
    options = parser.parse_args()
    if options.kills < 2 or not options.command:
        parser.error("name the example, and ask for at least 2 kills")
    if sys.platform != "linux" or os.geteuid() != 0:
        parser.error("network namespaces need Linux and root")
    # Ends the processes and removes the namespaces too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with namespaces() as hosts, tempfile.TemporaryDirectory() as folder:
        job = Job([*options.command, "--log-steps", "--steps", str(10**9)], hosts, folder)
        try:
            usual = usual_step(job)
            kills = disturb(job, options, usual)
        finally:
            job.stop()
    check_weights(job.commits)
    report(job.commits, kills, usual)


if __name__ == "__main__":
    main()
