"""DeepSpeed ZeRO-2: deepspeed --num_accelerators 2 with_deepspeed.py"""

import deepspeed
import job
import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import get_linear_schedule_with_warmup

deepspeed.init_distributed("gloo")
torch.set_num_threads(1)  # torchrun does this by itself
model, rows = job.make_model(), job.make_rows()
sampler = DistributedSampler(rows)
loader = DataLoader(rows, job.MICRO_BATCH, sampler=sampler)
optimizer = job.make_optimizer(model)
scheduler = get_linear_schedule_with_warmup(optimizer, job.WARMUP_STEPS, job.STEPS)
config = {
    "train_micro_batch_size_per_gpu": job.MICRO_BATCH,
    "gradient_accumulation_steps": job.ACCUMULATION,
    "gradient_clipping": job.MAX_GRAD_NORM,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
)

for epoch in range(job.EPOCHS):
    sampler.set_epoch(epoch)
    for batch in loader:
        engine.backward(engine(**batch).loss)
        engine.step()
