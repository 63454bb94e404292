"""A plain training loop on a stack of transformer layers, for check_cost.py.

python benchmarks/sized_script.py MILLIONS_OF_PARAMETERS STEPS
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

millions, steps = map(int, sys.argv[1:])
WORDS, BATCH, TOKENS = 8192, 4, 64
width = 512 if millions < 100 else 1024
layers = round((millions * 1e6 - 2 * WORDS * width) / (12 * width**2))

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(layers)]
model = nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.Linear(width, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
rows = TensorDataset(torch.randint(WORDS, (BATCH * steps, TOKENS + 1)))
for (ids,) in DataLoader(rows, BATCH, shuffle=True):
    logits = model(ids[:, :-1])
    nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
