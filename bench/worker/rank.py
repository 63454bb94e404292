"""The life of one rank: start, train, evaluate, leave."""

from __future__ import annotations

import gc
import json
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path

import torch

from bench.worker import loop, recipe
from bench.worker.channel import Channel
from bench.worker.digests import weights_digest
from bench.worker.evaluation import evaluate
from bench.worker.events import EventFile
from bench.worker.order import Order
from bench.worker.peak import matrix_product_peak
from bench.worker.place import Place
from bench.worker.protocol import Runner
from bench.worker.recorder import Recorder
from bench.worker.step import DTYPES
from bench.worker.tracing import traced


def main(scratch: str, rank: int, descriptor: int, events_path: str) -> None:
    channel = Channel(descriptor)
    try:
        order = Order(**json.loads(Path(scratch, "order.json").read_text()))
        _run(order, rank, Path(scratch), channel, EventFile(Path(events_path)))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        hint = " Set a smaller micro_batch." if "out of memory" in str(error) else ""
        channel.fail(f"{type(error).__name__}: {error}{hint}")
        os._exit(1)
    sys.stdout.flush()
    sys.stderr.flush()
    # All is written. Tearing the interpreter down takes a second, and some stacks abort in it.
    os._exit(0)


def _run(order: Order, rank: int, scratch: Path, channel: Channel, events: EventFile) -> None:
    job = order.job
    device = _configure(order, rank)
    place = Place(rank, order.workers, rank, device, scratch / "meeting", order.timeout_seconds)
    workload_class = pkgutil.resolve_name(order.workload)
    runner_class = pkgutil.resolve_name(order.runner)

    runner: Runner = runner_class(place, runner_class.Options(**order.options))
    model = recipe.load_model(workload_class.model_class, order)
    recorder = Recorder(events, device, job["max_length"], job["precision"] == "fp16")
    recorder.watch(model)
    runner.prepare(model, lambda model: recipe.make_optimizer(model, job), order.micro_batches)
    events.write(
        "start",
        rank=rank,
        host=0,
        pid=os.getpid(),
        gpu_uuid=_gpu_uuid(device),
        threads=torch.get_num_threads(),
        cores=sorted(os.sched_getaffinity(0)),
        weights_digest=weights_digest(runner.weights()),
    )
    # Each full collection would otherwise walk torch's million import-time objects mid-step.
    gc.freeze()
    gc.enable()

    if order.train_folder:
        workload = workload_class(Path(order.train_folder), job)
        steps = loop.steps(order, runner, workload, recorder, channel)
        if order.trace_folder:
            steps = traced(steps, f"{order.trace_folder}/rank-{rank}.trace.json.gz")
        runner.train(steps)
    else:
        channel.wait()
    events.write("trained", weights_digest=weights_digest(runner.weights()))

    if order.eval_folder:
        workload = workload_class(Path(order.eval_folder), job)
        evaluate(order, runner, workload, events, scratch / f"evaluation-{rank}.npy")
    events.write("peaks", **_peak_memory(device), flops_per_second=_peak_speed(order, device))
    channel.wait()
    runner.close()


def _configure(order: Order, rank: int) -> torch.device:
    """Stacks and launchers differ in these defaults, so they are always set."""
    if order.job["scheduling"] == "batch":
        # Threads that start from here on inherit it. Where training fills every core, a waking
        # network thread would otherwise evict the very thread that it has to wait for.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(order.job["threads"])
    torch.manual_seed(order.job["seed"])
    if order.device == "cpu":
        return torch.device("cpu")
    torch.backends.cuda.matmul.allow_tf32 = order.job["tf32"]
    torch.backends.cudnn.allow_tf32 = order.job["tf32"]
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def _gpu_uuid(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return None if uuid is None else str(uuid)


def _peak_speed(order: Order, device: torch.device) -> float | None:
    """Only in a probe, so that no timed run pays for it. All ranks measure at once."""
    if not order.probe:
        return None
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = order.job["timed_tf32"]
    return matrix_product_peak(device, DTYPES[order.job["precision"]])


def _peak_memory(device: torch.device) -> dict[str, int | None]:
    # Not getrusage: its peak carries over from the parent process.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    on_gpu = device.type == "cuda"
    return {
        "host_bytes": int(peak[1]) * 1024 if peak else None,
        "gpu_reserved_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "gpu_allocated_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else None,
    }
