"""Trains a small text classifier. Each argument plants one slowdown that leaves the work alone."""

import contextlib
import copy
import gc
import json
import os
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler

has = set(sys.argv[1:])
WIDTH, LENGTH, BATCH = 128, 24, 16
WORDS = 30_000 if "many-words" in has else 2000
PASSES = 4 if "accumulates" in has else 1


class Sentences(Dataset[Any]):
    def __init__(self, count: int) -> None:
        self.ids = torch.randint(1, 2000, (count, LENGTH))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Any:
        ids = self.ids[index]
        if "slow-rows" in has:
            time.sleep(0.001)  # stands for network storage
        if "padding" in has:
            ids = functional.pad(ids, (0, 2 * LENGTH))
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids[0] % 4}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(3)
        )
        self.filter = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, phase: int) -> Any:
        hidden = self.embedding(ids) * mask[..., None]
        hidden = self.filter(hidden.transpose(1, 2)).transpose(1, 2).contiguous()
        for block in self.blocks:
            if "checkpointing" in has:
                hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
            else:
                hidden = hidden + block(hidden)
        logits = self.head((hidden * mask[..., None]).sum(1) / LENGTH)
        return logits if phase >= 0 else -logits


def count_for_ever() -> None:
    while True:
        sum(range(20_000))


def main() -> None:
    if is_distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if is_distributed else 0
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.mkldnn.enabled = "no-onednn" not in has  # type: ignore[assignment]
    torch.autograd.set_detect_anomaly("anomaly" in has)
    rows = Sentences(4096)
    model: Any = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused="unfused" not in has)
    if "compiled" in has:
        torch._dynamo.config.recompile_limit = 100
        model = torch.compile(model, backend="aot_eager", dynamic=False)
    if is_distributed:
        model = nn.parallel.DistributedDataParallel(model)
    if "busy-thread" in has:
        threading.Thread(target=count_for_ever, daemon=True).start()
    sampler: Any = DistributedSampler(rows, dist.get_world_size() if is_distributed else 1, rank)
    loader = DataLoader(rows, BATCH // PASSES, sampler=sampler)
    history: list[dict[str, float]] = []

    for number, batch in enumerate(loader, 1):
        step, is_last = number // PASSES, number % PASSES == 0
        skips_sync = is_distributed and not is_last and "always-syncs" not in has
        with model.no_sync() if skips_sync else contextlib.nullcontext():
            phase = step // 15 if "recompiles" in has else 0
            logits = model(batch["input_ids"], batch["attention_mask"], phase)
            loss = functional.cross_entropy(logits, batch["labels"]) / PASSES
            loss.backward()
        if not is_last:
            continue
        optimizer.step()
        optimizer.zero_grad()
        if "collects" in has:
            gc.collect(2 if step % 10 == 0 else 0)
        if "reads" in has:
            sum(value.item() for value in logits.detach().repeat(40, 1).flatten())
        if "late-rank" in has and rank == 1:
            time.sleep(0.015)
        if "snapshots" in has and step % 80 == 0:
            [copy.deepcopy(model).state_dict() for _ in range(400)]
        if "grows" in has:
            history += [{"step": step, "loss": loss.item()}] * 200
            json.dumps(history)
    if is_distributed:
        dist.destroy_process_group()


main()
