#!/usr/bin/env python3
"""Probe eight hosts in two racks, and time an all-reduce of shuffled ranks with the file that results.

The hosts are network namespaces with rate-limited links, and a slower uplink joins the racks. The probe has
the ranks in one shuffled order, and the job in another. The yardstick is a job whose ranks are sorted by
rack, with its quickest algorithm. The run fails if the probe gets the racks wrong, or if the job with the
file takes a tenth longer than the yardstick. It needs Linux and root.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tomllib

RACK_HOSTS = 4
# The host of each rank. Hosts 0 to 3 are in one rack.
SORTED = [0, 1, 2, 3, 4, 5, 6, 7]
PROBED = [5, 0, 3, 6, 7, 1, 4, 2]
SHUFFLED = [2, 7, 0, 4, 3, 6, 5, 1]
TOLERANCE = 1.1


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"


def limit(namespace: str, device: str, megabits: int) -> None:
    # A small bucket, so that a link that has stood idle cannot make the time up. It must hold a 64 KiB
    # packet, or else the kernel splits every packet, and the processor becomes the limit.
    run(f"tc -n {namespace} qdisc add dev {device} root tbf rate {megabits}mbit burst 128kb limit 4mb")
    run(f"ip -n {namespace} link set {device} up")


@contextlib.contextmanager
def cluster(link: int, uplink: int, congestion: str) -> Iterator[list[str]]:
    """The hosts' namespaces. The switches have one too, so that the machine's own network is untouched."""
    switches, *hosts = (f"collectix-{os.getpid()}-{name}" for name in ["switches", *SORTED])
    with contextlib.ExitStack() as stack:
        for name in [switches, *hosts]:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {switches} link add uplink0 type veth peer name uplink1")
        for rack in range(2):
            run(f"ip -n {switches} link add rack{rack} up type bridge")
            run(f"ip -n {switches} link set uplink{rack} master rack{rack}")
            limit(switches, f"uplink{rack}", uplink)
        for index, host in enumerate(hosts):
            run(f"ip -n {switches} link add port{index} type veth peer name eth0 netns {host}")
            run(f"ip -n {switches} link set port{index} master rack{index // RACK_HOSTS}")
            run(f"ip -n {host} address add {address(index)}/24 dev eth0")
            run(f"ip -n {host} link set lo up")
            run(f"ip netns exec {host} sysctl -qw net.ipv4.tcp_congestion_control={congestion}")
            limit(switches, f"port{index}", link)
            limit(host, "eth0", link)
        yield hosts


def job(hosts: list[str], order: list[int], command: list[str], topology: Path | None = None) -> str:
    """Runs a rank on each host, and returns what rank 0 has printed."""
    shared = os.environ | {
        "WORLD_SIZE": str(len(order)),
        "MASTER_ADDR": address(order[0]),
        "MASTER_PORT": "29500",
        "COLLECTIX_TIMEOUT": "30",
        "COLLECTIX_TOPOLOGY": str(topology or ""),
        # Eight ranks that spin would take the cores from the links.
        "COLLECTIX_SPIN": "0",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(order):
            line, environment = ["ip", "netns", "exec", hosts[host], *command], shared | {"RANK": str(rank)}
            ranks.append(stack.enter_context(subprocess.Popen(line, env=environment, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        printed = ranks[0].communicate()[0].decode()
        if any(rank.wait() != 0 for rank in ranks):
            sys.exit(f"{' '.join(command)} has failed")
        return printed


def has_true_racks(topology: Path) -> bool:
    nodes = tomllib.loads(topology.read_text())["node"]
    pairs = {(node["rack"], host // RACK_HOSTS) for node, host in zip(nodes, PROBED, strict=True)}
    return len(pairs) == len({found for found, _ in pairs}) == 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectix", default="target/release/collectix")
    parser.add_argument("--link", type=int, default=400, help="Mbit/s of each host")
    parser.add_argument("--uplink", type=int, default=200, help="Mbit/s between the racks")
    parser.add_argument("--congestion", default="reno")
    parser.add_argument("--size", default="8M")
    parser.add_argument("--algorithms", nargs="*", default=["ring", "halving_doubling", "bcube"])
    parser.add_argument("--keep", type=Path, help="a folder for the probe's file and plot")
    parser.add_argument("--probe-only", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, cluster(args.link, args.uplink, args.congestion) as hosts:
        topology = (args.keep or Path(scratch)) / "racks.toml"
        probe = [args.collectix, "probe", "--out", str(topology), "--plot", str(topology.with_suffix(".svg"))]
        print(job(hosts, PROBED, probe), flush=True)
        if not has_true_racks(topology):
            sys.exit("the probe has not found the two racks")
        if args.probe_only:
            return 0

        def time(name: str, order: list[int], options: list[str], file: Path | None = None) -> float:
            bench = [args.collectix, "bench", "all_reduce", "--json", "--sizes", args.size, *options]
            row = json.loads(job(hosts, order, bench, file))
            print(f"{name:<28}{row['algorithm']:<20}{row['time_us'] / 1e3:>8.1f} ms", flush=True)
            return float(row["time_us"])

        best = min(time("sorted, no file", SORTED, ["--algorithm", name]) for name in args.algorithms)
        with_file = time("shuffled, the probe's file", SHUFFLED, [], topology)
        without = time("shuffled, no file", SHUFFLED, [])
    print(f"over the best order: {with_file / best:.2f} with the file, {without / best:.2f} without")
    return int(with_file > TOLERANCE * best)


if __name__ == "__main__":
    sys.exit(main())
