"""Trains with Hugging Face's Accelerate, on collectix.

pip install ./crates/collectix-torch accelerate
torchrun --nproc-per-node 2 examples/torch_accelerate.py [BACKEND]
"""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader


def main(backend: str = "collectix") -> None:
    # This is the one line. It comes before `Accelerator`, which would otherwise make a group of its own.
    dist.init_process_group(backend)

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(torch.randn(4096, 2), 64))

    for epoch in range(1, 4):
        for pairs in batches:
            loss = nn.functional.mse_loss(model(pairs), pairs.prod(1, keepdim=True))
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        mean = accelerator.gather(loss.detach()).mean()
        accelerator.print(f"epoch {epoch} on {accelerator.num_processes} ranks  loss {mean:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
