"""Accelerate: accelerate launch --multi_gpu --num_processes 2 with_accelerate.py

On a CPU, too, it is --multi_gpu that makes the launcher start several processes.
"""

import job
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=job.ACCUMULATION)
model = job.make_model()
loader = DataLoader(job.make_rows(), job.MICRO_BATCH, shuffle=True)
optimizer = job.make_optimizer(model)
ranks = accelerator.num_processes  # a prepared scheduler steps once for each rank
scheduler = get_linear_schedule_with_warmup(optimizer, ranks * job.WARMUP_STEPS, ranks * job.STEPS)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

for _ in range(job.EPOCHS):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), job.MAX_GRAD_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
accelerator.end_training()
