"""A loop that resumes exactly: bench check --script "python resumable.py" --resume

To see what bench says of a broken resume, name what it is to forget, as in `resumable.py schedule`.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

forgets, file = set(sys.argv[1:]), Path("checkpoint.pt")
STEPS, BATCH, SAVE_EVERY = 60, 16, 12

torch.manual_seed(0)
inputs = torch.randn(320, 8)
rows = TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
parts = {"weights": model, "optimizer": optimizer, "schedule": schedule}

step = 0
if file.exists():
    saved = torch.load(file)
    for name in parts.keys() - forgets:
        parts[name].load_state_dict(saved[name])
    if "random" not in forgets:
        torch.set_rng_state(saved["random"])
    step = saved["step"]

while step < STEPS:
    epoch, used = divmod(step, len(rows) // BATCH)
    # The loader has a generator of its own, so that starting it leaves dropout's alone.
    generator = torch.Generator().manual_seed(epoch)
    batches = torch.randperm(len(rows), generator=generator).split(BATCH)
    remaining = batches if "position" in forgets else batches[used:]
    for x, y in DataLoader(rows, batch_sampler=remaining, generator=generator):
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        step += 1
        if step % SAVE_EVERY == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"random": torch.get_rng_state(), "step": step}, file)
