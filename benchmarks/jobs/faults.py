"""Two ranks of Lightning, with the fault that FAULT names on rank 1."""

import os
import re
import socket
import time
from pathlib import Path

import torch
from tools import callbacks

from support import digits, loops

FAULT, GUILTY = os.environ["FAULT"], os.environ["RANK"] == "1"


def begins(fault):
    if due := fault == FAULT and GUILTY:
        Path("began").touch()
    return due


class Data(digits.Digits):
    served = 0

    def __getitem__(self, index):
        self.served += 1
        if self.served == 400 and begins("socket in a worker"):
            server = loops.silent_server()
            socket.create_connection(server.getsockname()).recv(1)  # socket in a worker
        return super().__getitem__(index)


class Model(digits.Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx != 100:
            return
        if begins("GIL held"):
            re.match(r"(a+)+$", "a" * 64 + "!")  # GIL held
        if begins("barrier on one rank"):
            torch.distributed.barrier()  # barrier on one rank
        if begins("healthy: a 45 s export"):
            with open("export.bin", "wb", buffering=0) as file:
                for _ in range(450):
                    file.write(bytes(100_000))
                    time.sleep(0.1)


trainer = digits.trainer(callbacks=callbacks(digits.lightning.Callback), devices=2, strategy="ddp", max_epochs=1)
trainer.fit(Model(), digits.loader(Data(), num_workers=1))
