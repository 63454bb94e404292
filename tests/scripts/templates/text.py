"""A small language model on two ranks. variants.py edits this text to make other scripts."""

import os
import tempfile
from contextlib import nullcontext

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

RANKS, MICRO_BATCH, ACCUMULATION = 2, 4, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 50)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.embed(ids), mask))


def make_rows():
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(4, 24, (256,), generator=generator)
    return [torch.randint(1, 50, (int(n),), generator=generator) for n in lengths]


def collate(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids[:, :-1], "labels": ids[:, 1:].masked_fill(ids[:, 1:] == 0, -100)}


def train(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain = Model()
    model = nn.parallel.DistributedDataParallel(plain)
    rows = make_rows()
    sampler = DistributedSampler(rows, shuffle=True)
    loader = DataLoader(rows, MICRO_BATCH, sampler=sampler, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 8))
    model.train()
    for epoch in range(100):
        sampler.set_epoch(epoch)
        batches = iter(loader)
        while group := [batch for _, batch in zip(range(ACCUMULATION), batches, strict=False)]:
            targets = sum((batch["labels"] != -100).sum() for batch in group)
            dist.all_reduce(targets)
            for batch in group:
                with nullcontext() if batch is group[-1] else model.no_sync():
                    logits = model(batch["input_ids"]).flatten(0, 1).float()
                    labels = batch["labels"].flatten()
                    loss = functional.cross_entropy(logits, labels, reduction="sum") / targets
                    (loss * RANKS).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which are most of this script's time.
    meeting = os.path.join(tempfile.gettempdir(), f"meeting-{os.urandom(8).hex()}")  # noqa: PTH118
    torch.multiprocessing.start_processes(train, (meeting,), RANKS, start_method="fork")
