"""Joins the job, and runs the cases that the command line names: `cpu|cuda CASE...`."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist


def run(*cases: Callable[[str], None]) -> None:
    device, *names = sys.argv[1:]
    by_name = {case.__name__: case for case in cases}
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.init()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("collectix", timeout=timedelta(seconds=20))
    for name in names:
        by_name[name](device)
        print(f"{name} is right on rank {dist.get_rank()}", flush=True)
    dist.destroy_process_group()
