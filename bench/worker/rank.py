"""The life of one rank: start, train, evaluate, leave."""

import gc
import json
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from bench.wire.channel import Channel, Heartbeat
from bench.wire.events import EventFile, Peaks, Start, Trained
from bench.wire.rank_config import RankConfig
from bench.worker import checkpoint, collectives, faults, loop, probe, recipe
from bench.worker.digests import weights_digest
from bench.worker.peak_flops import matrix_product_peak
from bench.worker.peak_memory import PeakMemory
from bench.worker.place import Place
from bench.worker.protocol import Runner
from bench.worker.recorder import Recorder
from bench.worker.requests import RequestHandler
from bench.worker.step import make_scaler
from bench.worker.tensors import DTYPES, gpu_uuid


def main(scratch: str, rank: int, descriptor: int, events_path: str) -> None:
    channel, config = Channel(descriptor), None
    try:
        config = RankConfig(**json.loads(Path(scratch, "config.json").read_text()))
        _run(config, rank, Path(scratch), channel, EventFile(Path(events_path)))
    except Exception as error:
        with suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exc()
            sys.stderr.flush()
        channel.fail(faults.describe(error, config))
        os._exit(1)
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing the interpreter down would take a second, and some stacks abort in it.
    os._exit(0)


def _run(config: RankConfig, rank: int, scratch: Path, channel: Channel, events: EventFile) -> None:
    job, heartbeat = config.job, Heartbeat(scratch / f"heartbeat-{rank}")
    heartbeat.beat()
    local_rank = rank % config.ranks_per_host
    device = _configure(config, local_rank)
    meeting_dir = (scratch / "meeting").resolve()
    place = Place(
        rank,
        config.workers,
        local_rank,
        device,
        meeting_dir,
        config.timeout_seconds,
        **config.meeting,
    )
    workload_class = pkgutil.resolve_name(config.workload)
    train_data, eval_data = (
        workload_class(Path(folder), job) if folder else None
        for folder in (config.train_folder, config.eval_folder)
    )
    runner_class = pkgutil.resolve_name(config.runner)
    settings = job | config.options | {"workers": config.workers, "device": config.device}
    if config.is_trial and (reason := runner_class.refusal(settings)):
        raise ValueError(reason)
    runner: Runner = runner_class(place, runner_class.Options(**config.options))
    vars(runner).setdefault("job", job)

    model = recipe.load_model(config, runner.shards_weights)
    if config.checkpoint:
        checkpoint.load_weights(Path(config.checkpoint), model, runner.shards_weights)
    checked = train_data if config.probe and job["precision"] == "fp32" else None
    if checked is not None and rank == 0 and not runner.shards_weights:
        # Calling `forward` directly keeps a compiled model from compiling these shapes.
        probe.check_loss_is_a_sum(model, model.forward, checked, config)
    recorder = Recorder(events, device, job["max_length"], job["precision"] == "fp16", heartbeat)
    recorder.watch(model)
    heartbeat.beat()
    runner.prepare(model, lambda model: recipe.make_optimizer(model, job), config.micro_batches)
    if checked is not None and runner.shards_weights and not job["compile"]:
        probe.check_loss_is_a_sum(model, runner.model, checked, config)
        runner.after_evaluation()
    if runner.shards_state:
        collectives.watch(recorder, device)
    start = Start(
        rank=rank,
        host=place.host,
        pid=os.getpid(),
        gpu_uuid=gpu_uuid(device),
        threads=torch.get_num_threads(),
        cores=sorted(os.sched_getaffinity(0)),
        weights_digest=weights_digest(runner.weights()),
    )
    events.record(start)
    memory = PeakMemory(device)
    memory.reset()  # loading is no part of the peak
    # Each full collection would otherwise walk torch's million import-time objects mid-step.
    gc.freeze()
    gc.enable()

    scaler = make_scaler(config)
    requests = RequestHandler(
        config, runner, model, scaler, eval_data, scratch, channel, events, heartbeat, memory
    )
    if train_data is not None:
        runner.train(loop.steps(config, runner, train_data, recorder, requests))
    else:
        requests.until_granted()
    requests.until_granted()  # the final evaluation, for which a runner may gather its model
    peaks = memory.read()  # before the weights are gathered
    digest = weights_digest(runner.weights())
    events.record(Trained(digest, runner.conduct()))
    events.record(Peaks(**peaks, flops_per_second=_peak_speed(config, device)))
    channel.wait()
    runner.close()


def _configure(config: RankConfig, local_rank: int) -> torch.device:
    """Stacks and launchers differ in these defaults, so they are always set."""
    # Slurm and systemd signal all processes of a job at once, and a checkpoint needs the ranks.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if config.job["scheduling"] == "batch":
        # Threads that start from here on inherit it. Where training fills every core, a waking
        # network thread would otherwise evict the very thread that it has to wait for.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(config.job["threads"])
    torch.manual_seed(config.job["seed"])
    if config.device == "cpu":
        return torch.device("cpu")
    torch.backends.cuda.matmul.allow_tf32 = config.job["tf32"]
    torch.backends.cudnn.allow_tf32 = config.job["tf32"]
    if "TORCH_CUDNN_SDPA_DEPRIORITIZED" not in os.environ:
        # It builds a plan for each new shape of batch, long after any warm-up.
        torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _peak_speed(config: RankConfig, device: torch.device) -> float | None:
    """Only a probe measures this, so that no timed run pays for it. All ranks measure at once."""
    if not config.probe:
        return None
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = config.job["timed_tf32"]
    return matrix_product_peak(device, DTYPES[config.job["precision"]])
