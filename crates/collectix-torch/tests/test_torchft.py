"""examples/torch_ft.py and the benchmark of kills, with the real torchft and its Lighthouse on loopback."""

import contextlib
import importlib.util
import ipaddress
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import PATIENCE

ROOT = Path(__file__).parents[3]
LINE = re.compile(r"^step +(\d+)  replicas (\d)  weights (\w+)  loss (\S+)\n", re.MULTILINE)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="torchft is not installed")


def confined():
    """Only forks call this, since the module patches the process that imports it."""
    sys.path.insert(0, str(ROOT / "benches/peers"))
    return importlib.import_module("torchft_loopback")


class Job:
    def __init__(self, folder: Path, stack: contextlib.ExitStack, min_replicas: int) -> None:
        self.folder, self.stack, self.processes = folder, stack, {}

        def serve():
            # Any two quorums share a replica, so however slowly the test runs, the job has one history.
            _server, url = confined().start_lighthouse(
                min_replicas=min_replicas, join_timeout_ms=1000, heartbeat_timeout_ms=1000 * PATIENCE
            )
            print(f"listening at {url}", flush=True)
            signal.pause()

        self.fork("lighthouse", serve)
        self.url = self.until(lambda: re.search(r"listening at (\S+)\n", self.output("lighthouse")))[1]

    def start(self, name: str, steps: int = 10**9) -> None:
        def train():
            # As under torchrun, whose agent serves the store.
            store = confined().host_store()
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), RANK="0", WORLD_SIZE="1")
            os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHFT_LIGHTHOUSE=self.url)
            sys.argv[1:] = ["--steps", str(steps)]
            runpy.run_path(str(ROOT / "examples/torch_ft.py"), run_name="__main__")

        self.fork(name, train)

    def fork(self, name: str, body) -> None:
        def logged():
            with (self.folder / name).open("a") as file, contextlib.redirect_stdout(file):
                body()

        (self.folder / name).touch()
        process = self.processes[name] = multiprocessing.get_context("fork").Process(target=logged)
        process.start()
        self.stack.callback(process.join)
        self.stack.callback(process.kill)

    def output(self, name: str) -> str:
        return (self.folder / name).read_text()

    def weights(self, name: str, replicas: int | None = None) -> dict[int, str]:
        """By step, for the steps that this many replicas took part in."""
        lines = LINE.findall(self.output(name))
        return {int(step): weights for step, count, weights, _ in lines if replicas in (None, int(count))}

    def step_of_all(self, names: str, after: int) -> int:
        """Waits for a step that exactly these replicas have made together."""

        def common():
            steps = set.intersection(*(set(self.weights(name, len(names))) for name in names))
            return [step for step in steps if step > after]

        return max(self.until(common))

    def until(self, look):
        deadline = time.monotonic() + PATIENCE
        while not (found := look()):
            statuses = {name: process.exitcode for name, process in self.processes.items()}
            assert set(statuses.values()) <= {None, -signal.SIGKILL} and time.monotonic() < deadline, statuses
            time.sleep(0.05)
        return found


def socket_addresses(pid: int) -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """The local addresses of a process's TCP sockets."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(str(descriptor.readlink()))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    found = set()
    for digits in (row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in links):
        words = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", digits))
        address = ipaddress.ip_address(b"".join(words))
        found.add(getattr(address, "ipv4_mapped", None) or address)
    return found


def test_a_killed_replica_comes_back_with_the_others_weights(tmp_path):
    with contextlib.ExitStack() as stack:
        job = Job(tmp_path, stack, min_replicas=2)
        for name in "abc":
            job.start(name)
        step = job.step_of_all("abc", after=0)
        job.processes["a"].kill()
        step = job.step_of_all("bc", after=step)
        job.start("d")
        job.step_of_all("bcd", after=step)
        addresses = set().union(
            *(socket_addresses(job.processes[name].pid) for name in ("lighthouse", *"bcd"))
        )
    assert addresses and all(address.is_loopback for address in addresses), addresses
    history = job.weights("b")
    for name in "acd":
        assert all(history.get(step, weights) == weights for step, weights in job.weights(name).items())
    assert min(job.weights("d")) > step, "the new replica started from nothing"
    assert len(set(history.values())) == len(history), "some steps did not train"


def test_the_example_learns_and_exits(tmp_path):
    with contextlib.ExitStack() as stack:
        job = Job(tmp_path, stack, min_replicas=1)
        job.start("a", steps=200)
        job.processes["a"].join(PATIENCE)
        assert job.processes["a"].exitcode == 0
    losses = [float(loss) for *_, loss in LINE.findall(job.output("a"))]
    assert len(losses) == 10 and min(losses[-3:]) < 0.1, "with no training it is about 1"


def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benches/peers/torchft_kills.py", "--backend=collectix", "--kills=3"]
    # So long that a busy machine is not taken for a dead one.
    patient = ["--timeout-ms=10000", "--heartbeat-timeout-ms=2000"]
    output = subprocess.check_output([*command, *patient], text=True, timeout=3 * PATIENCE)
    committed, tried = map(int, re.search(r"committed on survivors .*\((\d+) of (\d+)\)", output).groups())
    assert 0 < committed <= tried and "3 kills" in output
