"""Trains with Lightning, on collectix.

pip install ./crates/collectix-torch lightning
torchrun --nproc-per-node 2 examples/torch_lightning.py [BACKEND]
"""

import sys

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Multiplier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, pairs: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(pairs), pairs.prod(1, keepdim=True))
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.callback_metrics["loss"]
        self.print(f"epoch {self.current_epoch + 1} on {self.trainer.world_size} ranks  loss {loss:.6f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(backend: str = "collectix") -> None:
    # This is the one line.
    strategy = DDPStrategy(process_group_backend=backend)

    torch.manual_seed(0)
    trainer = Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Multiplier(), DataLoader(torch.randn(4096, 2), 64))


if __name__ == "__main__":
    main(*sys.argv[1:])
