"""Rank 1 has fewer batches than rank 0. StallGuard reports `uneven_data`, and ends the job."""

import lightning as L
from digits import Classifier, Digits
from torch.utils.data import DataLoader, Subset

from stallguard import StallGuardCallback


class Sharded(Classifier):
    def train_dataloader(self):
        shard = range(1000) if self.global_rank == 0 else range(1000, 1797)
        return DataLoader(Subset(Digits(), shard), batch_size=8)


if __name__ == "__main__":
    guard = StallGuardCallback(abort_after=15)
    L.Trainer(accelerator="cpu", devices=2, max_epochs=3, use_distributed_sampler=False, callbacks=[guard]).fit(
        Sharded()
    )
