"""Prints the seconds from a loaded Lightning to the end of the first step."""

import time

import lightning
import torch
from tools import callbacks


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch).sum()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        print("first step after", time.perf_counter() - began)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


model, loader = Model(), torch.utils.data.DataLoader(torch.ones(1, 4))
model.configure_optimizers()  # its first call imports much of torch
began = time.perf_counter()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(callbacks=callbacks(lightning.Callback), max_steps=1, **quiet).fit(model, loader)
