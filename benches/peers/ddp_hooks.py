"""Times a DDP step with 64 MiB of gradients, under PyTorch's fp16 hook on Gloo and under our hooks.

usage: HOSTS=4 LINK_RATE=500mbit CONGESTION=reno scripts/over-slow-link PYTHON benches/peers/ddp_hooks.py
PYTHON must have PyTorch and the backend.
"""

import os
import statistics
import time

# That is the interface which `over-slow-link` gives each rank.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="wire")
import torch
import torch.distributed as dist
from collectix import ddp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS = 2048, 4
WARM_UP_STEPS, STEPS = 2, 5
CASES = [
    ("gloo", allreduce_hook),
    ("gloo", fp16_compress_hook),
    ("collectix", allreduce_hook),
    ("collectix", ddp.bf16_compress_hook),
    ("collectix", ddp.int8_compress_hook),
    ("collectix", ddp.int4_compress_hook),
]


def main() -> None:
    dist.init_process_group("collectix")
    groups = {"collectix": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    batch = torch.randn(1, WIDTH)
    for backend, hook in CASES:
        layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        model = DistributedDataParallel(layers, process_group=groups[backend], init_sync=False)
        model.register_comm_hook(groups[backend], hook)
        times = []
        for _ in range(WARM_UP_STEPS + STEPS):
            began = time.perf_counter()
            model(batch).sum().backward()
            model.zero_grad(set_to_none=False)
            times.append(time.perf_counter() - began)
        print(
            f"{backend:<10} {hook.__name__:<20} {statistics.median(times[WARM_UP_STEPS:]) * 1e3:7.0f} ms",
            flush=True,
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
