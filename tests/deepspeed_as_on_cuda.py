"""The real DeepSpeed runner, made to treat autocast on a CPU as it does on CUDA."""

import torch

from bench_runners.deepspeed import DeepSpeed


class AsOnCuda(DeepSpeed):
    def step(self, step):
        # DeepSpeed looks only at CUDA's flag before it turns off its own device's autocast.
        torch.set_autocast_enabled("cuda", True)
        super().step(step)

    def conduct(self):
        return super().conduct() | {"bucket_values": str(self.optimizer.reduce_bucket_size)}
