#!/usr/bin/env python3
"""Time an all-reduce at odd lengths from 4 B to 256 MiB, and show where the time a byte rises most.

With no cliff, a longer call is never much slower a byte than a shorter one.
"""

import argparse
import json
import subprocess
from itertools import pairwise

# Odd counts of 4-byte elements, each about twice the last.
SIZES = [4 * (2**power + 2**power // 7 | 1) for power in range(26)] + [256 * 2**20 - 4]


def times(command: list[str]) -> dict[int, float]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {row["bytes"]: row["time_us"] for row in map(json.loads, output.splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectix", default="target/release/collectix")
    parser.add_argument("--ranks", nargs="+", default=list("2345678"))
    parser.add_argument("--dtypes", nargs="+", default=["f32", "bf16"])
    parser.add_argument("--transport", default="shm")
    args = parser.parse_args()

    bench = [args.collectix, "bench", "all_reduce", "--json", "--transport", args.transport]
    bench += ["--sizes", ",".join(map(str, SIZES))]
    runs = {
        f"{dtype} x {ranks}": times([*bench, "-n", ranks, "--dtype", dtype])
        for dtype in args.dtypes
        for ranks in args.ranks
    }
    print(f"{'bytes':>10}" + "".join(f"{name:>10}" for name in runs))
    for size in SIZES:
        print(f"{size:>10}" + "".join(f"{run[size]:>10.1f}" for run in runs.values()))
    steps = [
        max(run[long] / long * short / run[short] for short, long in pairwise(SIZES)) for run in runs.values()
    ]
    print(f"{'worst step':>10}" + "".join(f"{step:>9.1f}x" for step in steps))


if __name__ == "__main__":
    main()
