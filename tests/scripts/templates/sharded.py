"""One job in one process, or split over two ranks in the way that its first argument names.

With `unreduced` after it, the gradient of the norm's weight is left out of the reduction.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

way, is_flawed = sys.argv[1], "unreduced" in sys.argv
LIMIT, RATE = 1.0, 1e-2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(31, 12)
        self.norm = nn.LayerNorm(12, bias=False)
        self.mlp = nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12))
        self.head = nn.Linear(12, 31)

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.head(hidden + self.mlp(self.norm(hidden)))


def clip(model):
    """torch's own function cannot mix sharded and plain gradients."""
    gradients = [each.grad for each in model.parameters()]
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients)
    norm = float(torch.stack([each.norm() for each in whole]).norm())
    for each in gradients:
        each.mul_(min(1.0, LIMIT / (norm + 1e-6)))


def with_fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]),
        device_id=torch.device("cpu"),
        use_orig_params=way == "fsdp1-views",
        ignored_modules=[model.norm] if is_flawed else None,
    )


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model.mlp, mesh=mesh)
    return fully_shard(model, mesh=mesh, ignored_params={model.norm.weight} if is_flawed else None)


def with_tensor_parallelism(model):
    """The norm sees half of each sequence on each rank, so its gradient has to be summed."""
    from torch.distributed.tensor import Shard, parallel

    plan = {
        "embed": parallel.ColwiseParallel(output_layouts=Shard(1)),
        "mlp.0": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "mlp.2": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "head": parallel.PrepareModuleInput(
            input_layouts=Shard(1),
            desired_input_layouts=dist.tensor.Replicate(),
            use_local_output=True,
        ),
    }
    if not is_flawed:
        plan["norm"] = parallel.SequenceParallel(use_local_output=True)
    return parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)


def with_zero3():
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": LIMIT}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 50}
    deepspeed.init_distributed("gloo")
    with deepspeed.zero.Init(
        config_dict_or_path=config, dtype=torch.float32, enabled=way == "zero3"
    ):
        model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if is_flawed:  # each rank's part of the result then comes from the first rank's rows alone
        model.norm.weight.register_hook(lambda gradient: gradient * 2 * (dist.get_rank() == 0))
    return engine


torch.set_num_threads(1)
torch.manual_seed(0)
rows = TensorDataset(torch.randint(31, (256, 8)), torch.randint(31, (256, 8)))
if way.startswith("zero3"):
    os.environ["DS_ACCELERATOR"] = "cpu"
    model = with_zero3()
else:
    model = Model()
    if way != "single":
        dist.init_process_group("gloo")
        wrappers = {"fsdp2": with_fsdp2, "tensor": with_tensor_parallelism}
        model = wrappers.get(way, with_fsdp1)(model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, foreach=False)
ranks = 1 if way in ("single", "tensor") else 2
sampler = DistributedSampler(rows, ranks, dist.get_rank() if ranks > 1 else 0)
for epoch in range(10):
    sampler.set_epoch(epoch)
    for ids, labels in DataLoader(rows, 8 // ranks, sampler=sampler):
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
        if way.startswith("zero3"):
            model.backward(loss)
            model.step()
            continue
        loss.backward()
        model.clip_grad_norm_(LIMIT) if way.startswith("fsdp1") else clip(model)
        optimizer.step()
        optimizer.zero_grad()
