"""Attention with dropout. Its arguments swap in stand-ins for things that need a GPU.

`flash` imports a `flash_attn` package that the test has written. `replicas` runs nn.DataParallel
with copies that stay on the CPU. `full` runs out of memory unless the model is compiled or its
activations are offloaded.
"""

import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(20, 24), nn.Dropout(0.2), nn.Linear(8, 20)

    def forward(self, ids):
        is_uncompiled = "full" in sys.argv and os.environ.get("TORCH_COMPILE_DISABLE")
        if is_uncompiled and not torch._C._autograd._top_saved_tensors_default_hooks(False):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        parts = self.drop(self.embed(ids)).chunk(3, -1)
        if "flash" in sys.argv:
            return self.head(importlib.import_module("flash_attn").flash_attn_func(*parts, 0.1))
        return self.head(nn.functional.scaled_dot_product_attention(*parts, dropout_p=0.1))


def replica_of(module):
    """As torch makes one: its weights are plain attributes that lead back to the original's."""
    replica = module._replicate_for_data_parallel()
    for name, part in module.named_children():
        setattr(replica, name, replica_of(part))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    return replica


def in_threads(replicas, inputs, named, devices):
    with ThreadPoolExecutor(1) as threads:  # two would race for the CPU's one random generator
        return list(threads.map(lambda replica, own: replica(*own), replicas, inputs))


class OnTwoDevices(nn.DataParallel):
    def forward(self, ids):
        self.device_ids = [0, 1]
        replicas = [replica_of(self.module) for _ in self.device_ids]
        return torch.cat(self.parallel_apply(replicas, [[x] for x in ids.chunk(2)], [{}, {}]))


torch.set_num_threads(1)
torch.manual_seed(0)
model = Model()
if "replicas" in sys.argv:
    nn.parallel.parallel_apply = in_threads
    sys.modules["torch.nn.parallel.data_parallel"].parallel_apply = in_threads
    model = OnTwoDevices(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
rows = TensorDataset(torch.randint(20, (400, 6)), torch.randint(20, (400, 6)))
for ids, labels in DataLoader(rows, 8, shuffle=True):
    nn.functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
