"""A Lightning classifier on scikit-learn's digits."""

import importlib
import os
import time

import torch
from sklearn.datasets import load_digits

from stallguard import StallGuardCallback

lightning = importlib.import_module(os.environ.get("TEST_LIGHTNING", "lightning.pytorch"))


class Digits(torch.utils.data.Dataset):
    def __init__(self):
        images, self.labels = load_digits(return_X_y=True)
        self.images = (images / 16).astype("float32")

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


class Classifier(lightning.LightningModule):
    step_seconds = 0.01

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 10))

    def loss(self, batch):
        time.sleep(self.step_seconds)
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(dataset=None, **options):
    return torch.utils.data.DataLoader(Digits() if dataset is None else dataset, **{"batch_size": 4, **options})


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if "callbacks" not in options:
        options["callbacks"] = [StallGuardCallback()]
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1000, **quiet, **options})
