"""A job that resumes from its last checkpoint. With REHEARSE=1, its last rank freezes in the first attempt."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import stallguard

CHECKPOINT = Path("last.pt")

guard = stallguard.watch()  # before the rendezvous, so that it is watched too
# torchrun's store outlives an attempt, so each attempt needs keys of its own.
store, rank, world_size = next(dist.rendezvous("env://"))
attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world_size)

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
data = torch.utils.data.TensorDataset(images.float() / 16, labels)
loader = torch.utils.data.DataLoader(data, batch_size=32, sampler=torch.utils.data.DistributedSampler(data))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters())

first_epoch = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
    print(f"resuming at epoch {first_epoch}", flush=True)

with guard:
    for epoch in range(first_epoch, 4):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in guard.iterate(loader):
            if os.environ.get("REHEARSE") and (first_epoch, epoch, rank) == (0, 2, world_size - 1):
                time.sleep(10**6)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        if rank == 0:
            with guard.phase("checkpoint"):
                # Renamed into place, since an abort may come in mid-write.
                torch.save(
                    {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "draft.pt"
                )
                os.replace("draft.pt", CHECKPOINT)
dist.destroy_process_group()
