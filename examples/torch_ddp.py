"""DDP on collectix. Only the backend's name differs from the same program on Gloo.

pip install ./crates/collectix-torch
torchrun --nproc-per-node 4 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("collectix")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(301):
        pairs = torch.randn(128, 2)
        loss = nn.functional.mse_loss(model(pairs), pairs.prod(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step:3}  loss {mean:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
