"""A download hangs before the first step. StallGuard reports a `network` freeze, and ends the job."""

import socket

import lightning as L
import torch
from digits import Classifier, Digits
from torch.utils.data import DataLoader

from stallguard import StallGuardCallback

silent_server = socket.create_server(("127.0.0.1", 0))


class Pretrained(Classifier):
    def setup(self, stage):
        url = f"http://127.0.0.1:{silent_server.getsockname()[1]}/weights.pt"
        torch.hub.download_url_to_file(url, "weights.pt")  # culprit


# Start-up has no learnt deadline, and would get 5 minutes.
trainer = L.Trainer(max_epochs=3, callbacks=[StallGuardCallback(timeout=15, abort_after=15, verbose=True)])
trainer.fit(Pretrained(), DataLoader(Digits(), batch_size=8))
