"""A healthy Lightning run that does not end."""

import os

from lightning.pytorch.loggers import WandbLogger

from support import digits


class Model(digits.Classifier):
    step_seconds = 0.05

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


logger = "WITH_WANDB" in os.environ and WandbLogger(project="digits")
trainer = digits.trainer(logger=logger, max_epochs=-1, limit_val_batches=20, enable_checkpointing=True)
trainer.fit(Model(), digits.loader(num_workers=1), digits.loader())
