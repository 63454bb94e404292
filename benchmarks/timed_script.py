"""A plain training script for script_timing.py. It knows nothing of bench."""

import argparse
import itertools
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

_WARMUP_STEPS = 10
_QUEUED_BATCHES = 8


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def compute(seconds: float) -> None:
    """Unlike `spin`, this makes no progress while the process is stopped."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def prefetched(batches: Iterator[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
    ready: queue.Queue[list[torch.Tensor]] = queue.Queue(_QUEUED_BATCHES)

    def fill() -> None:
        for batch in batches:
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    while True:
        yield ready.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--wait", type=float, default=0, help="Seconds to add to each step.")
    parser.add_argument("--delay", type=float, default=0, help="A share to add to each step.")
    parser.add_argument("--stall", type=float, default=0, help="Seconds for every 20th step.")
    parser.add_argument("--helper", choices=["worker", "thread"], help="What loads the batches.")
    parser.add_argument("--read", type=float, default=0, help="Seconds that a batch waits.")
    parser.add_argument("--decode", type=float, default=0, help="CPU seconds for a batch.")
    given = parser.parse_args()

    def collate(rows: list[tuple[torch.Tensor]]) -> list[torch.Tensor]:
        if given.read:
            time.sleep(given.read)
        compute(given.decode)
        return list(default_collate(rows))

    torch.set_num_threads(1)
    torch.manual_seed(0)
    width = given.width
    layers = [m for _ in range(4) for m in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows = TensorDataset(torch.randn(256, 32, width).repeat(512 // width, 1, 1))
    workers: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(
        rows, 8, shuffle=True, collate_fn=collate, **workers if given.helper == "worker" else {}
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    for step, (inputs,) in enumerate(
        prefetched(batches) if given.helper == "thread" else batches, 1
    ):
        began = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs).backward()
        spin(given.wait + given.delay * (time.perf_counter() - began))
        if step % 20 == 0:
            spin(given.stall)
        optimizer.step()
        if step == _WARMUP_STEPS:
            warm = time.perf_counter()
        if step == given.steps:
            break
    print("seconds a step:", (time.perf_counter() - warm) / (step - _WARMUP_STEPS))


if __name__ == "__main__":
    main()
