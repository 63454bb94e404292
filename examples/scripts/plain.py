"""A hand-written DistributedDataParallel loop: torchrun --nproc-per-node 2 plain.py"""

from contextlib import nullcontext

import job
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import get_linear_schedule_with_warmup

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(job.make_model())
rows = job.make_rows()
sampler = DistributedSampler(rows)
loader = DataLoader(rows, job.MICRO_BATCH, sampler=sampler)
optimizer = job.make_optimizer(model)
scheduler = get_linear_schedule_with_warmup(optimizer, job.WARMUP_STEPS, job.STEPS)

for epoch in range(job.EPOCHS):
    sampler.set_epoch(epoch)
    for number, batch in enumerate(loader, 1):
        steps_now = number % job.ACCUMULATION == 0
        with nullcontext() if steps_now else model.no_sync():
            loss = model(**batch).loss / job.ACCUMULATION
            loss.backward()
        if steps_now:
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.MAX_GRAD_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
dist.destroy_process_group()
