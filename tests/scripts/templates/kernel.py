"""A small network in bf16 autocast, whose activation is a Triton kernel or torch's own.

Without a GPU, Triton's interpreter runs the kernel. Triton still compiles it for an H100.
"""

import sys

import torch
import triton
import triton.language as tl
from torch.utils.data import DataLoader, TensorDataset
from triton.backends.compiler import GPUTarget

does = set(sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK = 1024


def multiply(left, right, out, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < count
    product = tl.load(left + places, inside) * tl.load(right + places, inside)
    tl.store(out + places, product, inside)


if device == "cpu":
    types = dict.fromkeys(["left", "right", "out"], "*fp32") | {"count": "i32"}
    source = triton.compiler.ASTSource(triton.jit(multiply), types, {"block": BLOCK})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"].startswith(b"\x7fELF")
    triton.knobs.runtime.interpret = True
kernel = triton.jit(multiply)


@torch.library.custom_op("example::product", mutates_args=())
def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    left, right = left.contiguous(), right.contiguous()
    out, count = torch.empty_like(left), left.numel()
    kernel[(triton.cdiv(count, BLOCK),)](left, right, out, count, BLOCK)
    return out


def differentiate(context, gradient):
    left, right = context.saved_tensors
    towards_left, towards_right = product(gradient, right), product(gradient, left)
    return towards_left, towards_right * (0.5 if "wrong-backward" in does else 1)


product.register_fake(lambda left, right: left.new_empty(left.shape))
product.register_autograd(
    differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Gate(torch.nn.Module):
    def forward(self, hidden):
        left, right = hidden.float().chunk(2, -1)
        return product(left, right) if "triton" in does else left * right


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 128), Gate(), torch.nn.Linear(64, 4)).to(device)
if "compiles" in does:
    model = torch.compile(model, fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = DataLoader(TensorDataset(torch.randn(256, 32), torch.randn(256, 4)), 16, shuffle=True)
for _ in range(1000):
    for inputs, targets in loader:
        with torch.autocast(device, torch.bfloat16):
            outputs = model(inputs.to(device))
        torch.nn.functional.mse_loss(outputs.float(), targets.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
