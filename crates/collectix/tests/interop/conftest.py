"""Hosts are network namespaces on a switch, which is one too, so the machine's own network is untouched."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

HELLO = os.environ["COLLECTIX_TEST_HELLO"]
PATIENCE = 180


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Process:
    def __init__(self, command, variables, log):
        self.log = log
        environment = {**os.environ, "COLLECTIX_TIMEOUT": "30", "COLLECTIX_DUMP_DIR": "off"}
        environment.update({name: str(value) for name, value in variables.items()})
        with log.open("w") as file:
            self.child = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def output(self):
        return self.log.read_text()

    def await_text(self, text, count=1):
        wait_for(lambda: self.output().count(text) >= count or self.child.poll() is not None)
        assert self.output().count(text) >= count, self.output()

    def finish(self, status=0):
        assert self.child.wait(PATIENCE) == status, self.output()
        return self.output()

    def stop(self):
        for how in (signal.SIGTERM, signal.SIGKILL):
            if self.child.poll() is None:
                os.killpg(self.child.pid, how)
                try:
                    self.child.wait(5)
                except subprocess.TimeoutExpired:
                    continue


class Host:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.namespace = cluster, name, f"collectix-{os.getpid()}-{name}"
        subprocess.run(["ip", "netns", "add", self.namespace], check=True)
        cluster.hosts.append(self)
        self.run("ip link set lo up")
        self.files = cluster.folder / name
        self.files.mkdir()
        self.set_names("")

    def set_names(self, lines):
        (self.files / "hosts").write_text(f"127.0.0.1 localhost\n{lines}\n")

    def run(self, line):
        command = ["ip", "netns", "exec", self.namespace, "sh", "-ec", line]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def start(self, *command, setup=":", **variables):
        """Runs it with this host's name and hosts file, and with no name server."""
        script = f"""hostname {self.name}; mount --bind {self.files}/hosts /etc/hosts
                     mount --bind /dev/null /etc/resolv.conf; {setup}; exec "$@" """
        network = f"--net=/run/netns/{self.namespace}"
        inside = ["nsenter", network, "unshare", "--uts", "--mount", "sh", "-ec", script, "sh"]
        log = self.cluster.folder / f"{len(self.cluster.processes)}.log"
        self.cluster.processes.append(Process([*inside, *command], variables, log))
        return self.cluster.processes[-1]

    def listeners(self):
        return [line.split()[3] for line in self.run("ss -Hltn").splitlines()]


class Cluster:
    def __init__(self, folder):
        self.folder, self.hosts, self.processes = folder, [], []
        self.end = folder / "end"
        self.switch = Host(self, "switch")
        self.switch.run("ip link add name bridge up type bridge")

    def host(self, *addresses):
        host = Host(self, f"node{len(self.hosts) - 1}")
        self.switch.run(f"ip link add {host.name} type veth peer name eth0 netns {host.namespace}")
        self.switch.run(f"ip link set {host.name} master bridge up")
        for address in addresses:
            host.run(f"ip address add {address} dev eth0 {'nodad' if ':' in address else ''}")
        host.run("ip link set eth0 up")
        return host

    def pair(self):
        return [self.host("10.77.0.1/24"), self.host("10.77.0.2/24")]

    def job(self, hosts, *, held=False, each=lambda rank: {}, **variables):
        """Starts a rank on each of `hosts`, the last first. A held job lives until `release`."""
        command = [HELLO, "--all-pairs", *(["--until", self.end] if held else [])]
        common = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500, **variables}
        order = reversed(range(len(hosts)))
        return [hosts[rank].start(*command, RANK=rank, **{**common, **each(rank)}) for rank in order][::-1]

    def release(self):
        self.end.touch()

    def close(self):
        for process in reversed(self.processes):
            process.stop()
        for host in self.hosts:
            subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


def greeting(size):
    return f"the ranks add up to {sum(range(size))}\n"


def await_joined(ranks):
    for rank in ranks:
        rank.await_text(greeting(len(ranks)))


def assert_succeeds(ranks):
    for rank in ranks:
        assert rank.finish().endswith(greeting(len(ranks)))


def rings(process):
    """How many peers it shares memory with."""
    return Path(f"/proc/{process.child.pid}/maps").read_text().count("memfd:collectix")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
