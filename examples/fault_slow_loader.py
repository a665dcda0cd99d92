"""Each sample comes from slow storage. After about 30 s, StallGuard reports a `data_loading` slowdown."""

import time

import lightning as L
from digits import Classifier, Digits
from torch.utils.data import DataLoader

from stallguard import StallGuardCallback


class OnSlowStorage(Digits):
    def __getitem__(self, index):
        time.sleep(0.02)  # culprit
        return super().__getitem__(index)


if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=3, callbacks=[StallGuardCallback()])
    trainer.fit(Classifier(), DataLoader(OnSlowStorage(), batch_size=8, num_workers=1))
