"""The tracker's server stops answering. After 20 s, StallGuard reports a `logging` freeze, and ends the job."""

import socket

import lightning as L
from digits import Classifier, Digits
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from stallguard import StallGuardCallback

silent_server = socket.create_server(("127.0.0.1", 0))


class RemoteLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if step > 100:
            socket.create_connection(silent_server.getsockname()).recv(1)  # culprit


trainer = L.Trainer(max_epochs=3, logger=RemoteLogger("."), callbacks=[StallGuardCallback(abort_after=20)])
trainer.fit(Classifier(), DataLoader(Digits(), batch_size=8))
