"""torchft on collectix. Kill a replica and the others go on; start it again and it catches up.

pip install ./crates/collectix-torch --requirement benches/peers/torchft_requirements.txt
torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 1 --join_timeout_ms 1000
export TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510
torchrun --standalone examples/torch_ft.py    # once for each replica
"""

import argparse
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps

    # The group has no members yet. torchft gives it those of each new quorum.
    dist.init_process_group("collectix", enable_reconfigure=True, timeout=timedelta(seconds=30))
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 1))
    adam = torch.optim.Adam(model.parameters(), lr=0.01)

    # A replica that is behind gets this state from one that is not.
    def save() -> dict[str, Any]:
        return {"model": model.state_dict(), "adam": adam.state_dict()}

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])

    manager = torchft.Manager(dist.group.WORLD, load_state_dict=load, state_dict=save, min_replica_size=1)
    replica = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, adam)

    torch.seed()
    while (before := manager.current_step()) < steps:
        optimizer.zero_grad()  # Asks for a quorum.
        pairs = torch.randn(128, 2)
        loss = nn.functional.mse_loss(replica(pairs), pairs.prod(1, keepdim=True))
        loss.backward()
        optimizer.step()  # Does nothing if a failure has spoilt the gradients.
        step = manager.current_step()
        if step == before + 1 and step % 20 == 0 and manager.errored() is None:
            weights = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
            replicas = manager.num_participants()
            print(f"step {step:5}  replicas {replicas}  weights {weights:08x}  loss {loss:.4f}", flush=True)
    manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
