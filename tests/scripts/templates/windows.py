"""A recurrent model on random windows of a text, with no loader and with time as the first axis."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

RANKS, MICRO_BATCH, ACCUMULATION = 1, 16, 1
TIME = 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(50, 8), nn.LSTM(8, 8), nn.Linear(8, 50)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0].tanh())


def train(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text, model = torch.randint(50, (3000,)), nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + rank)
    for _ in range(200):
        for _ in range(ACCUMULATION):
            places = torch.arange(TIME)[:, None] + torch.randint(len(text) - 20, (MICRO_BATCH,))
            ids, following = text[places], text[places + 1]
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), following.flatten())
            (loss / ACCUMULATION).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    meeting = os.path.join(tempfile.gettempdir(), f"meeting-{os.urandom(8).hex()}")  # noqa: PTH118
    torch.multiprocessing.start_processes(train, (meeting,), RANKS, start_method="fork")
