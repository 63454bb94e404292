"""Turns the events of a probe's launch into the record that parity and budgets use."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from bench.analysis.steps import join_ranks, replicas_agree
from bench.store.replay import read_events
from bench.store.schema import Probe, ProbeStep
from bench.wire.events import Probed
from bench.wire.rank_config import RankConfig


def read_probe(folder: Path, config: RankConfig) -> Probe:
    events, job = read_events(folder, config.workers), config.job
    steps = join_ranks(events.ranks, untimed=1)
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    assert events.end
    # Between its steps a probe copies the weights, which a timed launch does not.
    starts = {phase.name: phase.t for phase in events.phases}
    copying = starts["shutdown"] - starts["training"] - steps.seconds.sum()
    step_seconds = float(np.median(steps.seconds[steps.timed]))
    probed = {each.step: each for each in events.ranks[0].probed}
    return Probe(
        precision=job["precision"],
        seed=job["seed"],
        steps=[_step(row, probed.get(row["step"]), job["precision"]) for row in steps.table],
        replicas_agree=replicas_agree(events.ranks),
        max_grad_norm=job["max_grad_norm"] if math.isfinite(job["max_grad_norm"]) else None,
        step_seconds=step_seconds,
        overhead_seconds=max(0, events.end.t - copying - len(steps) * step_seconds),
        host_memory_bytes=sum(peak.host_bytes or 0 for peak in peaks),
        gpu_memory_bytes=max(peak.gpu_reserved_bytes or 0 for peak in peaks) or None,
        peak_flops_per_second=sum(peak.flops_per_second or 0 for peak in peaks) or None,
    )


def _step(row: Any, probed: Probed | None, precision: str) -> ProbeStep:
    fields = {name: row[name].item() for name in ProbeStep.model_fields if name in row.dtype.names}
    if probed:
        fields["loss_factor"] = probed.loss_factor
    if probed and probed.received_norms:
        fields["received_norm"] = math.hypot(*probed.received_norms.values())
        fields["received_norms"] = probed.received_norms if precision == "fp32" else {}
    return ProbeStep(**fields)
