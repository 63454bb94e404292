"""FSDP2, started by mp.spawn: python with_fsdp2.py"""

import job
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import get_linear_schedule_with_warmup


def train(rank, ranks):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=ranks)
    torch.set_num_threads(1)  # torchrun does this by itself
    model, rows = job.make_model(), job.make_rows()
    mesh = dist.init_device_mesh("cpu", (ranks,))
    for part in (*model.bert.encoder.layer, model):
        fully_shard(part, mesh=mesh)
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, job.MICRO_BATCH, sampler=sampler)
    optimizer = job.make_optimizer(model)
    scheduler = get_linear_schedule_with_warmup(optimizer, job.WARMUP_STEPS, job.STEPS)

    for epoch in range(job.EPOCHS):
        sampler.set_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            (model(**batch).loss / job.ACCUMULATION).backward()
            if number % job.ACCUMULATION == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), job.MAX_GRAD_NORM)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (2,), nprocs=2)
