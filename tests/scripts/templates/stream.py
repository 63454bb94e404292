"""A language model on a stream of documents. variants.py edits this text to make other scripts."""

import os
import random
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

RANKS, MICRO_BATCH, ACCUMULATION = 1, 16, 1
SHUFFLE_SEED = 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(50, 16), nn.Embedding(24, 16)
        self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 50)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        sample = (position_ids == 0).cumsum(1)
        mask = (sample[:, :, None] == sample[:, None]).tril()
        hidden = self.embed(input_ids) + self.place(position_ids)
        mixed = functional.scaled_dot_product_attention(*self.mix(hidden).chunk(3, -1), mask)
        return self.head(hidden + mixed.tanh())


def make_documents():
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(6, 24, (4000,), generator=generator)
    return [torch.randint(1, 50, (int(n),), generator=generator) for n in lengths]


class Stream(IterableDataset):
    def __init__(self, documents, rank):
        self.documents, self.seed = documents[rank::RANKS], SHUFFLE_SEED + rank

    def __iter__(self):
        generator, buffer = random.Random(self.seed), []
        for document in self.documents:
            buffer.append(document)
            if len(buffer) == 500:
                yield buffer.pop(generator.randrange(500))
        yield from buffer


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def packed(rows):
    ids, places = torch.cat(rows)[None], torch.cat([torch.arange(len(x)) for x in rows])[None]
    return {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}


def train(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    documents = make_documents()
    batches = iter(DataLoader(Stream(documents, rank), MICRO_BATCH, collate_fn=padded))
    for _ in range(200):
        group = [next(batches) for _ in range(ACCUMULATION)]
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in group)
        dist.all_reduce(targets)
        for batch in group:
            inputs = {key: value for key, value in batch.items() if key != "labels"}
            logits, labels = model(**inputs)[:, :-1], batch["labels"][:, 1:]
            loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            (loss * RANKS / targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    meeting = os.path.join(tempfile.gettempdir(), f"meeting-{os.urandom(8).hex()}")  # noqa: PTH118
    torch.multiprocessing.start_processes(train, (meeting,), RANKS, start_method="fork")
