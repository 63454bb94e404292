"""What packing saves beside time, and what sharding saves in memory.

python benchmarks/packing.py operators
python benchmarks/packing.py recompilations
python benchmarks/packing.py sharding
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil
import torch
from side_by_side import TRAIN
from torch.utils._python_dispatch import TorchDispatchMode

from bench.jobs.load import FULL_JOB, read_job
from bench.planning import assets, models
from bench.tasks.squad.training import SquadWorkload
from bench.wire.rank_config import RankConfig
from bench.worker import packing, recipe
from bench.worker.place import Place
from bench.worker.stream import Feed


@click.group(help=__doc__)
def main() -> None:
    pass


def _steps(job_name: str, **settings: Any) -> Iterator[tuple[int, int]]:
    """Trains on one device in bf16, and yields each step's real and computed tokens."""
    settings |= {"data.train": str(TRAIN), "max_eval_examples": 0, "precision": "bf16"}
    job = read_job(job_name).updated(settings, "").checked()
    prepared = assets.prepare(job)
    folders = str(prepared.state.folder), str(prepared.train and prepared.train.folder)
    config = RankConfig("", {}, "", job.values(), 1, "cpu", *folders, 1000, 1)
    model, workload = recipe.load_model(config), SquadWorkload(Path(folders[1]), config.job)
    optimizer = recipe.make_optimizer(model, config.job)
    feed = Feed(workload, config, Place(0, 1, 0, torch.device("cpu"), Path(), 0))
    for number in range(1, 1000):
        batches, weight = feed.take(number)
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16):
                outputs = model(**batch.inputs)
            (workload.loss(outputs, batch) / weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        rows = [each.inputs.get(packing.SOURCES, each.inputs["input_ids"]) for each in batches]
        yield (
            sum(int(b.inputs["attention_mask"].sum()) for b in batches),
            sum(map(torch.numel, rows)),
        )


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        self.count += 1
        return operator(*arguments, **(named or {}))


def _narrowed(model: str, folder: str, **sizes: int) -> str:
    """Copies a model's configuration and tokenizer, with other sizes and no weights."""
    skipped = shutil.ignore_patterns("*.safetensors", "*.bin")
    copy = Path(shutil.copytree(models.fetch(model, False), Path(folder, "model"), ignore=skipped))
    (copy / "config.json").write_text(json.dumps(models.read_config(model) | sizes))
    return str(copy)


@main.command()
def operators() -> None:
    """Counts a step of the main job. The count depends on its 24 layers, and not on their width."""

    def one_operator(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        return torch.addcmul(query, key, value)

    torch.nn.functional.scaled_dot_product_attention = one_operator
    vars(packing).update(_has_flash_kernel=lambda _: True, flash_attention=one_operator)
    counts = {}
    with tempfile.TemporaryDirectory() as scratch:
        large = read_job(FULL_JOB).checked().recipe.model
        model = _narrowed(large, scratch, hidden_size=32, intermediate_size=32)
        for padding, size in ("longest", 12), ("longest", 24), ("packed", 48):
            steps = _steps(
                FULL_JOB, model=model, pretrained=False, padding=padding, micro_batch=size
            )
            next(steps)
            with _Operators() as counter:
                next(steps)
            counts[padding, size] = counter.count
            share = counter.count / counts["longest", 12]
            click.echo(f"padding={padding}, micro_batch={size}: {counter.count:,} ({share:.1%})")


@main.command()
def recompilations() -> None:
    """Takes 200 packed and compiled steps after the first, with a recompilation being an error."""
    steps = _steps("squad2-quick", padding="packed", compile=True, micro_batch=48, dropout=0)
    next(steps)
    with torch.compiler.set_stance("fail_on_recompile"):
        real, computed = zip(*(next(steps) for _ in range(200)), strict=True)
    padding = 1 - sum(real) / sum(computed)
    click.echo(
        f"No recompilation in 200 steps of {len(set(computed))} sizes, {padding:.2%} padding"
    )


@main.command()
@click.argument("stacks", nargs=-1)
def sharding(stacks: tuple[str, ...]) -> None:
    """Samples four ranks' resident memory over load, probe, checkpoint and resume."""
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 10}
        model = _narrowed(read_job("smoke").checked().recipe.model, scratch, **sizes)
        settings = {"model": model, "pretrained": False, "global_batch": 4, "max_steps": 4}
        settings |= {"max_eval_examples": 0, "checkpoint_every": 1}
        words = ["--job=smoke", "--workers=4", "--repeat=1", "--mode=sequential"]
        words += [f"--set={key}={value}" for key, value in settings.items()]
        for number, stack in enumerate(stacks or ("ddp", "fsdp")):
            out = Path(scratch, str(number))

            def saved(out: Path = out) -> bool:
                return any(out.glob("*/*/checkpoints/step-*"))

            first = _largest_rank(["run", "--stack", stack, *words, "--out", str(out)], saved, 130)
            second = _largest_rank(["resume", str(out)], lambda: False, 0)
            click.echo(f"{stack}: {first / 2**20:.0f} MiB, and {second / 2**20:.0f} MiB resumed")


def _largest_rank(words: list[str], should_stop: Callable[[], bool], code: int) -> int:
    """The kernel's own peak is read every 20 ms, since a rank resets it at times."""
    bench = psutil.Popen([sys.executable, "-m", "bench", *words], stdout=subprocess.DEVNULL)
    peak, stopped = 0, False
    while bench.poll() is None:
        with suppress(psutil.Error, OSError):
            for child in bench.children(recursive=True):
                status = Path(f"/proc/{child.pid}/status").read_text()
                if "VmHWM:" in status and any(".jsonl" in x.path for x in child.open_files()):
                    peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]))
        if not stopped and (stopped := should_stop()):
            bench.send_signal(signal.SIGINT)
        time.sleep(0.02)
    if bench.returncode != code:
        raise click.ClickException(f"bench {words[0]} ended with {bench.returncode}.")
    return peak


if __name__ == "__main__":
    main()
