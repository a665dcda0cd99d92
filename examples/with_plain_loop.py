"""A healthy loop with no framework."""

import torch
from sklearn.datasets import load_digits

import stallguard

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images.float() / 16, labels), batch_size=32)
model = torch.nn.Linear(64, 10)
optimizer = torch.optim.Adam(model.parameters())

with stallguard.watch() as guard:
    for _ in range(3):
        for inputs, targets in guard.iterate(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        with guard.phase("checkpoint"):
            torch.save(model.state_dict(), "digits.pt")
