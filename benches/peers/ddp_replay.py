"""Records a DDP job at one link rate, and compares its replay at other rates with real runs there.

usage: ddp_replay.py [--collectix PATH]     (run as root, with a Python that has PyTorch and the backend)
Fails if a prediction is off by more than a tenth.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
from predictions import TOLERANCE, over_slow_link, topology

RECORDED_MEGABITS, OTHER_MEGABITS = 400, [100, 200, 800]
RANKS, WARM_UP_STEPS, STEPS = 2, 4, 20


def train() -> None:
    """Prints the mean milliseconds of a step."""
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    import torch.distributed as dist

    dist.init_process_group("collectix")
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2)
    optimizer, batch, ends = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(1024, 512), []
    for _ in range(WARM_UP_STEPS + STEPS):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    print((ends[-1] - ends[WARM_UP_STEPS - 1]) / STEPS * 1e3)
    dist.destroy_process_group()


def compare(collectix: str, folder: Path) -> int:
    job, errors = [sys.executable, __file__, "--train"], []
    recorded = float(over_slow_link(job, RANKS, RECORDED_MEGABITS, COLLECTIX_RECORD=str(folder)))
    print(f"recorded at {RECORDED_MEGABITS} Mbit/s: {recorded:.1f} ms a step")
    for megabits in OTHER_MEGABITS:
        (folder / "network.toml").write_text(topology(megabits))
        replay = [
            collectix,
            "sim",
            "--replay",
            str(folder),
            "--network",
            str(folder / "network.toml"),
            "--json",
        ]
        predicted = json.loads(subprocess.check_output(replay))["predicted_ms"]
        real = float(over_slow_link(job, RANKS, megabits))
        errors.append(predicted / real - 1)
        print(
            f"{megabits} Mbit/s: real {real:.1f} ms, predicted {predicted:.1f} ms, {errors[-1]:+.1%}",
            flush=True,
        )
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectix", default="target/release/collectix")
    parser.add_argument("--train", action="store_true", help="be a rank of the job")
    args = parser.parse_args()
    if args.train:
        train()
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(compare(args.collectix, Path(folder)))
