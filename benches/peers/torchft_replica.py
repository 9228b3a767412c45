"""One replica of the job in torchft_kills.py. It trains until it is killed, and reports every step."""

import os
import struct
import time
import zlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torchft_loopback as loopback

# isort: split
import torch
import torch._dynamo  # Optimisers import it on first use, which a restarted replica should not wait for.
import torch.distributed as dist
import torchft  # type: ignore[import-not-found]
from torch import nn

WIDTH = 128
# The forward pass sleeps for this long, as if on an accelerator, so that four replicas fit on two cores.
COMPUTE_S = 0.04
# Shorter than a pipe's atomic write, so the replicas can share one.
REPORT = struct.Struct("id?qI")


class Attempt(NamedTuple):
    """One try at a step. `step` and `weights`, a checksum, are those that the replica has afterwards."""

    pid: int
    ended: float
    is_committed: bool
    step: int
    weights: int


@dataclass(frozen=True)
class Settings:
    backend: str
    lighthouse: str
    timeout: timedelta
    heartbeat_interval: timedelta


def train(settings: Settings, slot: int, reports: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        sgd.load_state_dict(state["sgd"])

    store = loopback.host_store()
    manager = torchft.Manager(
        process_group(settings),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "sgd": sgd.state_dict()},
        min_replica_size=1,
        timeout=settings.timeout,
        connect_timeout=settings.timeout,
        heartbeat_interval=settings.heartbeat_interval,
        init_sync=False,
        replica_id=f"replica{slot}",
        rank=0,
        world_size=1,
        store_addr=loopback.HOST,
        store_port=store.port,
        lighthouse_addr=settings.lighthouse,
    )
    replica = torchft.DistributedDataParallel(manager, model)
    torch.manual_seed(os.getpid())
    while True:
        manager.start_quorum()
        sgd.zero_grad()
        batch = torch.randn(16, WIDTH)
        loss = nn.functional.mse_loss(replica(batch), batch.flip(1))
        time.sleep(COMPUTE_S)
        loss.backward()
        # This asks the replica's own manager, so a short limit would gain nothing and could end the process.
        if is_committed := manager.should_commit(timeout=timedelta(seconds=60)):
            sgd.step()
        weights = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
        attempt = Attempt(os.getpid(), time.monotonic(), is_committed, manager.current_step(), weights)
        os.write(reports, REPORT.pack(*attempt))


def preload(settings: Settings) -> None:
    """Imports the backend's modules, so that a fork need not. A group with no members starts no thread."""
    if settings.backend == "collectix":
        process_group(settings)
        dist.destroy_process_group()


def process_group(settings: Settings) -> Any:
    if settings.backend == "gloo":
        # Unlike PyTorch's own reconfigurable Gloo, this needs no store that outlives every replica.
        return torchft.ProcessGroupGloo(timeout=settings.timeout)
    dist.init_process_group(
        "collectix",
        store=dist.HashStore(),
        rank=0,
        world_size=1,
        timeout=settings.timeout,
        enable_reconfigure=True,
    )
    return dist.group.WORLD
