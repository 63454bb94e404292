"""A regression in one process, whose arguments make it do one more thing or go wrong."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

does = set(sys.argv[1:])
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
if "compiles" in does:
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
rows = TensorDataset(torch.randn(40, 8), torch.randn(40, 1))
loader, out, step = DataLoader(rows, 4, shuffle=True), Path("out"), 0
if "resumes" in does and (out / "last.pt").exists():
    model.load_state_dict(torch.load(out / "last.pt"))
if "daemon" in does:
    subprocess.Popen("env -i setsid sleep 600 & echo $! > daemon.pid", shell=True)


def save_slowly(number):
    with (out / f"slow-{number}.txt").open("w") as file:
        print("begun", file=file, flush=True)
        time.sleep(1)
        print("whole", file=file)


for _ in range(2 if "short" in does else 10_000):
    for inputs, targets in loader:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        time.sleep(0.01)
        if "prints" in does:
            print("loss", loss.item().hex())
        if "never-steps" not in does:
            optimizer.step()
        optimizer.zero_grad()
        step += 1
        if "saves" in does and step % 3 == 0:
            (out / f"step-{step}").mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), out / f"step-{step}/weights.pt")
            torch.save(model.state_dict(), out / "last.draft")
            (out / "last.draft").replace(out / "last.pt")
            assert (out / "last.pt").stat().st_size
            (out / "old.pt").unlink(missing_ok=True)
            threading.Thread(target=save_slowly, args=[step]).start()
        if "evaluates" in does and step % 5 == 0:
            model.eval()
            time.sleep(0.3)
            model.train()
        if step == 6 and "crashes" in does:
            raise ValueError("the gasket blew")
        if step == 6 and "hangs" in does:
            time.sleep(600)
    if "exits-abruptly" in does:
        os._exit(0)
