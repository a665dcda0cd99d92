"""A healthy Lightning run. StallGuard prints one line."""

import lightning as L
from digits import Classifier, Digits
from torch.utils.data import DataLoader

from stallguard import StallGuardCallback

trainer = L.Trainer(max_epochs=3, callbacks=[StallGuardCallback()])
trainer.fit(Classifier(), DataLoader(Digits(), batch_size=32))
