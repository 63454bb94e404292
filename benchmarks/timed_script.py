"""A plain training script for script_timing.py. It knows nothing of bench."""

import argparse
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

_WARMUP_STEPS = 5


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--wait", type=float, default=0, help="Seconds to add to each step.")
    parser.add_argument("--delay", type=float, default=0, help="A share to add to each step.")
    parser.add_argument("--clock", type=Path, help="Gets the mean seconds of a step.")
    given = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    width = given.width
    layers = [m for _ in range(4) for m in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows = TensorDataset(torch.randn(256, 32, width))
    loader = DataLoader(rows, 8, shuffle=True)

    step, warm = 0, 0.0
    while step < given.steps:
        for (inputs,) in loader:
            began = time.perf_counter()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs).backward()
            spin(given.wait + given.delay * (time.perf_counter() - began))
            optimizer.step()
            step += 1
            warm = time.perf_counter() if step == _WARMUP_STEPS else warm
            if step == given.steps:
                break
    if given.clock:
        given.clock.write_text(str((time.perf_counter() - warm) / (step - _WARMUP_STEPS)))


if __name__ == "__main__":
    main()
