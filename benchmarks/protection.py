"""What each way of protecting the user's files costs a script.

python benchmarks/protection.py
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import click

from bench.launch import process
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.protection import METHOD_VARIABLE, Protection
from bench.launch.scratch import ScratchFolder
from bench.launch.turns import balanced

_FILES = 2000
_MEASURED = f"""
import json, time
began = time.perf_counter()
import torch
imported = time.perf_counter()
for number in range({_FILES}):
    with open(f"rows/{{number}}", "rb") as file:
        file.read()
read, weights = time.perf_counter(), torch.ones(2**26)
ready = time.perf_counter()
torch.save(weights, "weights.pt")
print(json.dumps({{
    "import torch (s)": imported - began,
    "read a small file (us)": (read - imported) / {_FILES} * 1e6,
    "save 256 MiB (s)": time.perf_counter() - ready,
}}))
"""


def measure(method: str, folder: Path) -> dict[str, float]:
    program, protection = Program([sys.executable, "-c", _MEASURED], folder, {}), Protection()
    layer = confinement = None
    if method != "none":
        os.environ[METHOD_VARIABLE] = method
        protection.choose([folder])
    began = time.perf_counter()
    if protection.method:
        layer, confinement = protection.cover(program, {})
    tree = ProcessTree(program, folder / "log", confinement=confinement)
    tree.wait(600)
    tree.kill()
    if layer:
        protection.lift(layer, folder)
    whole = {"the whole launch (s)": time.perf_counter() - began}
    (folder / "weights.pt").unlink(missing_ok=True)
    figures: dict[str, float] = json.loads(process.last_lines(folder / "log", 1))
    return figures | whole


@click.command(help=__doc__)
@click.option("--repeats", default=5, show_default=True)
def main(repeats: int) -> None:
    found: dict[str, list[dict[str, float]]] = {"none": [], "overlay": [], "trace": []}
    with ScratchFolder() as folder:
        (folder / "rows").mkdir()
        for number in range(_FILES):
            (folder / f"rows/{number}").write_bytes(bytes(4096))
        for repeat in range(repeats):
            for method in balanced(list(found), repeat):
                found[method].append(measure(method, folder))
    for method, launches in found.items():
        medians = {name: statistics.median(x[name] for x in launches) for name in launches[0]}
        click.echo(f"{method}: {', '.join(f'{name} {x:.3g}' for name, x in medians.items())}")


if __name__ == "__main__":
    main()
