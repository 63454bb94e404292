"""A small image classifier on two ranks. variants.py edits this text to make other scripts."""

import os
import tempfile
from contextlib import nullcontext

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, MICRO_BATCH, ACCUMULATION = 2, 8, 2


class Flipped(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.flip(2) if torch.rand(()) < 0.5 else image, label


def make_model():
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(8 * 5 * 5, 10))


def make_rows():
    generator = torch.Generator().manual_seed(1)
    images = torch.rand(512, 3, 12, 12, generator=generator)
    return Flipped(images, torch.randint(10, (512,), generator=generator))


def train(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain = make_model()
    model = nn.parallel.DistributedDataParallel(plain)
    rows = make_rows()
    sampler = DistributedSampler(rows, shuffle=True)
    loader = DataLoader(rows, MICRO_BATCH, sampler=sampler)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1600)
    criterion = nn.CrossEntropyLoss()
    model.train()
    for epoch in range(100):
        sampler.set_epoch(epoch)
        for number, (images, labels) in enumerate(loader, 1):
            steps_now = number % ACCUMULATION == 0
            with nullcontext() if steps_now else model.no_sync():
                loss = criterion(model(images), labels) / ACCUMULATION
                loss.backward()
            if steps_now:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which are most of this script's time.
    meeting = os.path.join(tempfile.gettempdir(), f"meeting-{os.urandom(8).hex()}")  # noqa: PTH118
    torch.multiprocessing.start_processes(train, (meeting,), RANKS, start_method="fork")
