# torchrun --nproc-per-node 2 three_faults.py
"""A sound training that three common habits make slow. `bench tune` finds them."""

import gc
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

ACCUMULATION = 4


class Rows(Dataset):
    def __init__(self):
        self.inputs = torch.randn(20_000, 16)
        self.labels = (self.inputs @ torch.randn(16, 4)).argmax(1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(0.001)  # stands for network storage
        return self.inputs[index], self.labels[index]


dist.init_process_group("gloo")
torch.manual_seed(0)
rows = Rows()
loader = DataLoader(rows, 8, sampler=DistributedSampler(rows))
layers = [nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 4)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

for number, (inputs, labels) in enumerate(loader, 1):
    loss = nn.functional.cross_entropy(model(inputs), labels) / ACCUMULATION
    loss.backward()
    if number % ACCUMULATION == 0:
        optimizer.step()
        optimizer.zero_grad()
        gc.collect()
dist.destroy_process_group()
