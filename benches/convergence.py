#!/usr/bin/env python3
"""Compare the candle transformer's held-out loss, on four simulated ranks, under each way of saving traffic.

It fails if int8 ends more than 1% above the uncompressed loss.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

WAYS = ["--wire f32", "--wire int8", "--wire int4", "--wire int4 --diloco 20"]
SEEDS = [1, 2, 3]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a UTF-8 text of a megabyte or more")
    parser.add_argument("--example", default="target/release/examples/train_candle")
    parser.add_argument("--steps", default="1000")
    args = parser.parse_args()

    def held_out_loss(way: str, seed: int) -> float:
        options = f"--simulate 4 --held-out 10 --write 0 --steps {args.steps} --seed {seed} {way}"
        environment = {**os.environ, "RAYON_NUM_THREADS": "1"}
        output = subprocess.check_output(
            [args.example, args.text, *options.split()], env=environment, text=True
        )
        return float(re.findall(r"held-out loss (\S+)", output)[0])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {way: [pool.submit(held_out_loss, way, seed) for seed in SEEDS] for way in WAYS}
    losses = {way: [run.result() for run in runs[way]] for way in WAYS}
    excess = {way: statistics.mean(losses[way]) / statistics.mean(losses[WAYS[0]]) - 1 for way in WAYS}
    for way in WAYS:
        print(f"{way:<24}", *(f"{loss:.4f}" for loss in losses[way]), f"{excess[way]:+.2%}")
    return int(excess["--wire int8"] > 0.01)


if __name__ == "__main__":
    sys.exit(main())
