"""Horovod: horovodrun -np 2 python with_horovod.py"""

import horovod.torch as hvd
import job
import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import get_linear_schedule_with_warmup

hvd.init()
torch.set_num_threads(1)  # torchrun does this by itself
model, rows = job.make_model(), job.make_rows()
sampler = DistributedSampler(rows, hvd.size(), hvd.rank())
loader = DataLoader(rows, job.MICRO_BATCH, sampler=sampler)
optimizer = hvd.DistributedOptimizer(
    job.make_optimizer(model), model.named_parameters(), backward_passes_per_step=job.ACCUMULATION
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
# A fresh optimizer has no state to share, and broadcast_optimizer_state would count a step.
scheduler = get_linear_schedule_with_warmup(optimizer, job.WARMUP_STEPS, job.STEPS)

for epoch in range(job.EPOCHS):
    sampler.set_epoch(epoch)
    for number, batch in enumerate(loader, 1):
        (model(**batch).loss / job.ACCUMULATION).backward()
        if number % job.ACCUMULATION == 0:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.MAX_GRAD_NORM)
            with optimizer.skip_synchronize():
                optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
