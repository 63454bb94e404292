"""Turns the events of a probe's launch into the record that parity and budgets use."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import TypeAdapter

from bench.analysis.steps import has_all_samples, join_ranks, replicas_agree
from bench.parity import own_samples, resuming
from bench.parity.joining import join_observations, leaders
from bench.parity.summing_up import sum_up
from bench.store.events import Events, RankEvents
from bench.store.replay import read_events
from bench.store.schema import Probe, ProbeStep
from bench.wire.as_written import AsWritten, Draw, OwnBatch, Place, StepDetail
from bench.wire.observed import LOSS_FACTORS, Observation, ObservedStep
from bench.wire.rank_config import RankConfig
from bench.wire.resuming import STEPS_FILE, TrainingState

T = TypeVar("T")
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def read_probe(folder: Path, config: RankConfig) -> Probe:
    events, job = read_events(folder, config.workers), config.job
    steps = join_ranks(events.ranks, untimed=1)
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    assert events.end
    # Between its steps a probe copies the weights, which a timed launch does not.
    starts = {phase.name: phase.t for phase in events.phases}
    copying = starts["shutdown"] - starts["training"] - steps.seconds.sum()
    step_seconds = float(np.median(steps.seconds[steps.timed]))
    return Probe(
        precision=job["precision"],
        seed=job["seed"],
        steps=[_step(row, events.ranks, job["precision"]) for row in steps.table],
        replicas_agree=replicas_agree(events.ranks),
        max_grad_norm=job["max_grad_norm"] if math.isfinite(job["max_grad_norm"]) else None,
        step_seconds=step_seconds,
        overhead_seconds=max(0, events.end.t - copying - len(steps) * step_seconds),
        **_memory(events),
        peak_flops_per_second=sum(peak.flops_per_second or 0 for peak in peaks) or None,
    )


def _step(row: Any, ranks: Sequence[RankEvents], precision: str) -> ProbeStep:
    fields = {name: row[name].item() for name in ProbeStep.model_fields if name in row.dtype.names}
    digests = [rank.steps["digest"][row["step"] - 1] for rank in ranks]
    fields["ranks_share_samples"] = len(set(digests)) < len(digests)
    probed = [each for rank in ranks for each in rank.probed if each.step == row["step"]]
    if probed:
        fields["loss_factor"] = probed[0].loss_factor
        fields["loss_weights"] = [weight for each in probed for weight in each.loss_weights]
    if probed and (norms := probed[0].received_norms):
        fields["received_norm"] = math.hypot(*norms.values())
        fields["received_norms"] = norms if precision == "fp32" else {}
    return ProbeStep(**fields)


def read_script_probe(folder: Path, workers: int) -> Probe:
    events, reader = read_events(folder, workers), TypeAdapter(Observation)
    files = (folder / f"observed-{rank}.json" for rank in range(workers))
    seen = join_observations([reader.validate_json(file.read_text()) for file in files])
    steps = join_ranks(events.ranks)
    rows = list(zip(steps.table, seen.steps, LOSS_FACTORS, strict=False))
    later_losses = steps.table["loss"][len(rows) :]
    for fresh, loss in zip((seen.stirred, seen.by_layer), later_losses, strict=False):
        if fresh:
            fresh.loss = float(loss)
    drawn = int(min(steps.table["samples"][:2], default=0))
    seen.counts_samples = has_all_samples(events.ranks) and not _rows_are_batches(seen, drawn)
    seen.samples_per_pass = _samples_per_pass(seen, drawn)
    own = [
        max(1e-4, whole - step.probe_seconds)
        for whole, step in zip(steps.seconds, seen.steps, strict=False)
    ]
    step_seconds = float(np.median(own[1:] or own or [1.0]))
    startup = events.seconds_by_phase["startup"] - sum(s.probe_seconds for s in seen.steps[:1])
    return Probe(
        precision=_PRECISIONS[seen.compute_dtype],
        seed=0,
        steps=[_script_step(*each, seen) for each in rows],
        replicas_agree=seen.gradients_apart_at is None,
        step_seconds=step_seconds,
        overhead_seconds=max(0.0, startup),
        **_memory(events),
        observed=seen,
    )


def read_as_written(folder: Path, data_ranks: Sequence[int], first_script: Path) -> AsWritten:
    """`first_script` is the file of rank 0 of the experiment's first script, if there is one."""
    workers = len(data_ranks)
    ranks = [_lines(folder / f"steps-{rank}.jsonl", StepDetail) for rank in range(workers)]
    draws = [each for file in folder.glob("draws-*.jsonl") for each in _lines(file, Draw)]
    table = join_ranks(read_events(folder, workers).ranks).table
    found = sum_up(ranks, data_ranks, table, draws, _lines(first_script, StepDetail))
    batches = [_lines(folder / f"batches-{rank}.jsonl", OwnBatch) for rank in leaders(data_ranks)]
    found.samples = {p: own for p in get_args(Place) if (own := own_samples.joined(batches, p))}
    found.stream_draws = (folder / "stream-draws").exists()
    return found


def read_training(folder: Path, workers: int) -> list[resuming.Step]:
    files = [folder / STEPS_FILE.format(rank=rank) for rank in range(workers)]
    steps = zip(*(_lines(file, TrainingState) for file in files), strict=False)
    losses = join_ranks(read_events(folder, workers).ranks).table["loss"].tolist()
    return [resuming.Step(*each) for each in zip(steps, losses, strict=False)]


def _lines(file: Path, kind: type[T]) -> list[T]:
    """The launch may have been ended in the middle of its last line."""
    reader, text = TypeAdapter(kind), file.read_text() if file.exists() else ""
    return [reader.validate_json(line) for line in text.split("\n")[:-1]]


def unobserved_probe(seconds: float) -> Probe:
    """Stands in for a probe in which the observer failed, so that speed is still measured."""
    return Probe(
        precision="fp32",
        seed=0,
        steps=[],
        replicas_agree=None,
        step_seconds=1.0,
        overhead_seconds=seconds,
        host_memory_bytes=0,
        gpu_memory_bytes=None,
        observed=Observation(obstacles=["observer_fault"], counts_samples=True),
    )


def _rows_are_batches(seen: Observation, drawn: int) -> bool:
    """Whether the loader hands out one row at a time, and the model is given several."""
    shapes = [shape for step in seen.steps[:1] for shape in step.input_shapes]
    return drawn == len(shapes) and any(len(shape) > 1 and 1 not in shape[:2] for shape in shapes)


def _samples_per_pass(seen: Observation, drawn: int) -> int | None:
    """Counts at the model if each rank, or each pass of a step, takes a slice of the same batch."""
    given = (
        (seen.micro_batch or 0) * sum(step.passes for step in seen.steps[:1]) * seen.data_workers
    )
    if seen.repeated_share and drawn == given * seen.data_workers:
        seen.obstacles.append("sliced_batch")
        seen.repeated_share = 0.0
        return seen.micro_batch
    passes = seen.steps[0].passes if seen.steps else 0
    if seen.rows and passes > 1 and (size := seen.micro_batch or 0) > 1 and drawn == given * passes:
        first, second = (seen.rows.indices[n * size * passes :][: size * passes] for n in (0, 1))
        return size if first[: len(second)] == second else None
    return None


def _script_step(row: Any, step: ObservedStep, factor: float, seen: Observation) -> ProbeStep:
    per_pass = seen.samples_per_pass
    samples = per_pass * (step.passes or 1) * seen.data_workers if per_pass else row["samples"]
    return ProbeStep(
        digest=0,
        samples=samples if seen.counts_samples else 0,
        learning_rate=row["learning_rate"],
        loss=row["loss"],
        gradient_norm=math.hypot(*(figures[0] for figures in step.gradients.values())),
        update_norm=math.hypot(*step.updates.values()),
        skipped=row["skipped"],
        loss_factor=factor,
    )


def _memory(events: Events) -> dict[str, Any]:
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    on_gpu = max((peak.gpu_reserved_bytes or 0 for peak in peaks), default=0)
    on_host = sum(peak.host_bytes or 0 for peak in peaks)
    return {"host_memory_bytes": on_host, "gpu_memory_bytes": on_gpu or None}
