"""A classifier on images that are sliced by hand, in an order that is drawn once in each epoch."""

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
images, labels = torch.randint(256, (3000, 3, 6, 6)), torch.randint(10, (3000,))
images = images / 255
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(1)
for _ in range(3):
    for rows in torch.randperm(len(images)).split(30):
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
