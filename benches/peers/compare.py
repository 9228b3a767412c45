#!/usr/bin/env python3
"""Measures collectix beside Open MPI, MPICH and Gloo in one run, on loopback. Run setup.sh first.

Every contender works on f32 heap buffers of non-zero values, sums in place, and has one process a rank. A
size is the bytes of the whole buffer. After a warm-up come seven batches of back-to-back calls, each about
40 ms long and begun with a barrier. A batch's figure is the slowest rank's time per call, and a size's is the
median batch. The contenders take turns for several rounds, and the table shows the median round.

The speed-up at a size is the fastest peer's time over ours. "bare", two spinning processes with no library,
is a yardstick and not a peer. For --api torch, install crates/collectix-torch into the peers' venv.
Measure on an idle machine, and never conclude from fewer than five rounds.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PEERS = Path(os.environ.get("COLLECTIX_PEERS", CACHE / "collectix-peers"))
OPS = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
SIZES = "16,1024,65536,1048576,16777216,67108864"

Times = dict[int, float]  # bytes -> microseconds per call
Process = tuple[list[object], dict[str, str]]  # command, extra environment
Contender = Callable[[argparse.Namespace], list[Process]]


def run(processes: list[Process]) -> Times:
    """Runs the processes together and reads the first one's JSON rows."""
    started = [
        subprocess.Popen(
            ["timeout", "300", *map(str, command)],
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command, env in processes
    ]
    outputs = [process.communicate()[0] for process in started]
    if any(process.returncode for process in started):
        sys.exit(f"{shlex.join(map(str, processes[0][0]))} failed:\n{''.join(outputs)}")
    rows = [json.loads(line) for line in outputs[0].splitlines() if line.startswith("{")]
    return {row["bytes"]: row["time_us"] for row in rows}


def torch_ranks(backend: str, args: argparse.Namespace) -> list[Process]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command: list[object] = [PEERS / "venv/bin/python", HERE / "torch_bench.py", backend, args.op, args.sizes]
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(args.ranks),
        "COLLECTIX_TRANSPORT": args.transport,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [(command, env | {"RANK": str(rank)}) for rank in range(args.ranks)]


def gloo(args: argparse.Namespace) -> list[Process]:
    return torch_ranks("gloo", args)


def openmpi(args: argparse.Namespace) -> list[Process]:
    btl = "self,sm" if args.transport == "shm" else "self,tcp"
    launcher = [PEERS / "openmpi/bin/mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", args.ranks]
    links = ["--mca", "pml", "ob1", "--mca", "btl", btl, "--mca", "btl_tcp_if_include", "lo"]
    return [([*launcher, *links, PEERS / "bench-openmpi", args.op, args.sizes], {})]


def mpich(args: argparse.Namespace) -> list[Process]:
    launcher = [PEERS / "mpich/bin/mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    env = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return [([*launcher, "-n", args.ranks, PEERS / "bench-mpich", args.op, args.sizes], env)]


def bare(args: argparse.Namespace) -> list[Process]:
    return [([PEERS / "bare", args.transport, args.sizes], {})]


def collectix(args: argparse.Namespace) -> list[Process]:
    if args.api == "torch":
        return torch_ranks("collectix", args)
    command = [args.collectix, "bench", args.op, "-n", args.ranks, "--transport", args.transport]
    return [([*command, "--api", args.api, "--sizes", args.sizes, "--json"], {})]


def contenders(args: argparse.Namespace) -> list[Contender]:
    if args.api == "torch":
        return [gloo, collectix]
    field: list[Contender] = [gloo, openmpi]
    # MPICH never yields its core, so it is only measured with a core for each rank.
    if args.transport == "shm" and args.ranks <= len(os.sched_getaffinity(0)):
        field.append(mpich)
    if args.op == "all_reduce" and args.ranks == 2:
        field.append(bare)
    if args.collectix:
        field.append(collectix)
    return field


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def sizes(text: str) -> str:
    return ",".join(str(positive(size)) for size in text.split(","))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--collectix", help="the collectix binary; without it only the peers run")
    parser.add_argument("--op", choices=OPS, default="all_reduce")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--transport", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--api", choices=["blocking", "async", "torch"], default="blocking")
    parser.add_argument("--sizes", type=sizes, default=SIZES, help="bytes, separated by commas")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--mean", type=float, default=0, help="fail under this geometric mean speed-up")
    parser.add_argument("--worst", type=float, default=0, help="fail under this speed-up at any size")
    args = parser.parse_args()
    if args.collectix and not shutil.which(args.collectix):
        parser.error(f"{args.collectix} is not a program: build it with `cargo build --release`")
    # setup.sh installs this last.
    if not (PEERS / "venv/bin/torchrun").exists():
        parser.error(f"the peers are not in {PEERS}: run {HERE / 'setup.sh'}")
    return args


def main() -> int:
    args = parse_args()
    field = {contender.__name__: contender for contender in contenders(args)}
    rounds = [{name: run(contender(args)) for name, contender in field.items()} for _ in range(args.rounds)]
    print(f"{args.op}, {args.ranks} ranks, {args.transport}, {args.api}: microseconds per call")
    print(f"{'bytes':>10}" + "".join(f"{name:>12}" for name in [*field, "speed-up"]))
    speedups = []
    for size in map(int, args.sizes.split(",")):
        times = {name: statistics.median(one[name][size] for one in rounds) for name in field}
        line = f"{size:>10}" + "".join(f"{time:>12.2f}" for time in times.values())
        if "collectix" in times:
            best = min(time for name, time in times.items() if name not in ("collectix", "bare"))
            speedups.append(best / times["collectix"])
            line += f"{speedups[-1]:>11.2f}x"
        print(line)
    if not speedups:
        return int(bool(args.mean or args.worst))
    mean, worst = statistics.geometric_mean(speedups), min(speedups)
    print(f"over the fastest peer at each size: mean {mean:.2f}x, worst {worst:.2f}x")
    return int(mean < args.mean or worst < args.worst)


if __name__ == "__main__":
    sys.exit(main())
