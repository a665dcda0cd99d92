"""Ray Train restarts a job that StallGuard has ended. With REHEARSE=1, a worker freezes in the first attempt."""

import os
import tempfile
import time
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from sklearn.datasets import load_digits

import stallguard


def train(config):
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    data = torch.utils.data.TensorDataset(images.float() / 16, labels)
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(data, batch_size=32))
    model = ray.train.torch.prepare_model(torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters())
    rank, first_epoch = ray.train.get_context().get_world_rank(), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "last.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch = saved["epoch"] + 1
        print(f"resuming at epoch {first_epoch}", flush=True)

    with stallguard.watch(abort_after=config["abort_after"], directory=config["directory"]) as guard:
        for epoch in range(first_epoch, 4):
            for inputs, targets in guard.iterate(loader):
                if config["rehearse"] and (first_epoch, epoch, rank) == (0, 2, 1):
                    time.sleep(10**6)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            with guard.phase("checkpoint"), tempfile.TemporaryDirectory() as folder:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, Path(folder, "last.pt"))
                ray.train.report({"epoch": epoch}, checkpoint=Checkpoint.from_directory(folder) if rank == 0 else None)


if __name__ == "__main__":
    if "RAY_ADDRESS" not in os.environ:
        ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
    # On a cluster, workers inherit neither the driver's variables nor its folder.
    config = {
        "abort_after": float(os.environ.get("STALLGUARD_ABORT_AFTER", 600)),
        "directory": os.path.abspath(os.environ.get("STALLGUARD_DIR", "stallguard_logs")),
        "rehearse": "REHEARSE" in os.environ,
    }
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.path.abspath("ray_results"), failure_config=FailureConfig(max_failures=3)),
    ).fit()
