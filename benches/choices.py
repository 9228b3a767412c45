#!/usr/bin/env python3
"""Compare the cost model's choice with the best algorithm, in the simulator.

For each network and number of ranks it prints the time of `auto` over that of the best algorithm, at each
size. It fails if any is above 1.1. Simulated times are the same on every machine.

Simulating a slow algorithm on many ranks takes long, so a run is stopped once it has clearly lost. Unless
--exhaustive is given, an algorithm is also left out where a shorter vector has shown that it would lose.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TOLERANCE = 1.1
SIZES = [1 << power for power in range(10, 29, 2)]
RANKS = [8, 12, 16, 24, 32, 48, 64, 100, 128, 256, 512, 1024]
SMALL_RACKS = """
ranks_per_host = 4
network.bandwidth = "12.5 Gbit/s"
rack = { hosts = 4, oversubscription = "2:1" }
"""
# From this size on, an all-reduce repeats one round at least four times. Its time for each byte is then
# assumed to fall no lower than this share.
STEADY_BYTES, STEADY_SHARE = 16 << 20, 0.85
# A run is stopped at this multiple of the time of `auto`.
LOST = 1.25


class Run(NamedTuple):
    algorithm: str
    time_us: float


class Simulator(NamedTuple):
    collectix: str
    op: str
    network: str
    ranks: int

    def runs(self, algorithm: str, size: int, limit_us: float | None = None) -> list[Run]:
        """Returns nothing if the limit has been reached."""
        command = [self.collectix, "sim", self.op, "--network", self.network, "--timing-only", "--json"]
        command += ["--ranks", str(self.ranks), "--bytes", str(size), "--algorithm", algorithm]
        command += [] if limit_us is None else ["--time-limit", str(math.ceil(limit_us))]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0 and "past its limit" not in done.stderr:
            sys.exit(done.stderr)
        return [Run(row["chosen"], row["time_us"]) for row in map(json.loads, done.stdout.splitlines())]


def compare(simulator: Simulator, sizes: list[int], is_exhaustive: bool) -> list[tuple[Run, Run]]:
    """The choice and the best algorithm, for each of the ascending sizes."""
    algorithms = {run.algorithm for run in simulator._replace(ranks=2).runs("all", 1024)}
    # A size, and a time that the algorithm has taken at least for it.
    known: dict[str, tuple[int, float]] = {}
    results = []
    for size in sizes:
        [auto] = simulator.runs("auto", size)
        known[auto.algorithm], best = (size, auto.time_us), auto
        for algorithm in sorted(algorithms - {auto.algorithm}):
            shorter, least = known.get(algorithm, (0, 0.0))
            if shorter >= STEADY_BYTES and simulator.op == "all_reduce":
                least *= STEADY_SHARE * size / shorter
            if least >= best.time_us and not is_exhaustive:
                continue
            # The first run goes to its end, because its time rules the algorithm out for many sizes.
            limit = LOST * auto.time_us if algorithm in known else None
            runs = simulator.runs(algorithm, size, limit)
            known[algorithm] = (size, runs[0].time_us if runs else LOST * auto.time_us)
            best = min([best, *runs], key=lambda run: run.time_us)
        results.append((auto, best))
    return results


def show(size: int) -> str:
    return f"{size >> 20}M" if size >= 1 << 20 else f"{size >> 10}K"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectix", default="target/release/collectix")
    parser.add_argument("--op", default="all_reduce")
    parser.add_argument("--networks", nargs="+", default=["ethernet", "infiniband", "gigabit", "small-racks"])
    parser.add_argument("--ranks", type=int, nargs="+", default=RANKS)
    parser.add_argument("--most-mib", type=int, default=256)
    parser.add_argument("--exhaustive", action="store_true")
    args = parser.parse_args()

    sizes = [size for size in SIZES if size <= args.most_mib << 20]
    ratios, misses = [], []
    print(f"{'network':<12}{'ranks':>6}" + "".join(f"{show(size):>6}" for size in sizes))
    with tempfile.TemporaryDirectory() as folder:
        small_racks = Path(folder) / "small-racks.toml"
        small_racks.write_text(SMALL_RACKS)
        for name in args.networks:
            for ranks in args.ranks:
                network = str(small_racks) if name == "small-racks" else name
                results = compare(Simulator(args.collectix, args.op, network, ranks), sizes, args.exhaustive)
                row = [auto.time_us / best.time_us for auto, best in results]
                print(f"{name:<12}{ranks:>6}" + "".join(f"{ratio:>6.2f}" for ratio in row), flush=True)
                ratios += row
                misses += [
                    f"{name}, {ranks} ranks, {show(size)}: "
                    f"{auto.algorithm} takes {ratio:.2f} times {best.algorithm}"
                    for size, ratio, (auto, best) in zip(sizes, row, results, strict=True)
                    if ratio > TOLERANCE
                ]
    print(
        *misses, f"{len(ratios) - len(misses)} of {len(ratios)} within 10%; worst {max(ratios):.2f}", sep="\n"
    )
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
