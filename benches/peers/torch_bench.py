"""Times one collective of a torch.distributed backend, by the method in compare.py.

usage: torch_bench.py BACKEND OP BYTES[,BYTES...] [DEVICE]   (RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT set)
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BATCHES = 7
BATCH_SECONDS = 0.04


def collective(op: str, size: int, device: str) -> Callable[[], object]:
    whole = (torch.arange(size // 4) % 7 + dist.get_rank() + 1).float().to(device)
    other = whole.clone()
    part = whole[: len(whole) // dist.get_world_size()].clone()
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
    }[op]


def batch(call: Callable[[], object], calls: int) -> float:
    """Seconds per call on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds.item())


def main() -> None:
    backend, op, sizes, device = [*sys.argv[1:], "cpu"][:4]
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group(backend)
    for size in map(int, sizes.split(",")):
        call = collective(op, size, device)
        batch(call, 2)
        calls = min(max(int(BATCH_SECONDS / batch(call, 3)), 2), 20000)
        seconds = statistics.median(batch(call, calls) for _ in range(BATCHES))
        if dist.get_rank() == 0:
            row = {"op": op, "ranks": dist.get_world_size(), "bytes": size, "time_us": seconds * 1e6}
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
