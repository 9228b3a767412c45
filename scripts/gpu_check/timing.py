"""Times an all-reduce of GPU memory on each path, through PyTorch beside Gloo and from Rust."""

import json
import sys

from . import COLLECTIX, PROGRAMS
from .machine import Gpus
from .process import Command
from .pytorch import LIBRARY, OUR_PATH
from .steps import Steps

SIZES = {1 << 10: "1 KiB", 1 << 20: "1 MiB", 1 << 26: "64 MiB"}


def measure(
    steps: Steps, gpus: Gpus, most_bytes: int, why_no_library: str | None, why_no_torch: str | None
) -> None:
    sizes, ranks = ",".join(str(size) for size in SIZES if size <= most_bytes), max(gpus.count, 2)
    from_rust: Command = [
        COLLECTIX,
        "bench",
        "all_reduce",
        "--device",
        gpus.vendor,
        "--sizes",
        sizes,
        "--json",
    ]

    def from_torch(backend: str) -> Command:
        return [sys.executable, PROGRAMS / "torch_bench.py", backend, "all_reduce", sizes, "cuda"]

    rows = {}
    for name, command, variables, why_not in [
        ("PyTorch, Gloo", from_torch("gloo"), {}, why_no_torch),
        ("PyTorch, our path", from_torch("collectix"), OUR_PATH, why_no_torch),
        ("Rust, our path", from_rust, OUR_PATH, None),
        (f"PyTorch, {gpus.library_name}", from_torch("collectix"), LIBRARY, why_no_torch or why_no_library),
        (f"Rust, {gpus.library_name}", from_rust, LIBRARY, why_no_library),
    ]:
        if steps.is_due(f"time::{name}", why_not):
            ended = steps.run(gpus.launch(command, ranks), variables)
            if steps.judge(f"time::{name}", ended, expected=('"time_us"',)):
                lines = (json.loads(line) for line in ended.output.splitlines() if line.startswith("{"))
                rows[name] = {line["bytes"]: line["time_us"] for line in lines}
    if rows:
        print_table(rows, ranks, gpus)


def print_table(rows: dict[str, dict[int, float]], ranks: int, gpus: Gpus) -> None:
    print(f"\nMicroseconds for an all-reduce of f32 among {ranks} ranks")
    print(f"{'':20}" + "".join(f"{label:>12}" for label in SIZES.values()))
    for name, times in sorted(rows.items()):
        print(f"{name:20}" + "".join(f"{times[size]:12.1f}" for size in SIZES if size in times))
    if gpus.count < ranks:
        print(f"The ranks take turns on one GPU, and {gpus.library_name} joins them by sockets.")
