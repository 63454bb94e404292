"""Measures where a step's time goes after warm-up, and how much of the machine it uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.analysis.steps import PARTS, Steps
from bench.store.events import RankEvents


@dataclass(frozen=True)
class Efficiency:
    padding_share: float | None = None
    data_seconds_per_step: float | None = None
    communication_seconds_per_step: float | None = None
    imbalance_seconds_per_step: float | None = None
    reduced_bytes_per_step: float | None = None
    flops_per_second: float | None = None
    peak_flops_share: float | None = None
    gathered_bytes_per_step: float | None = None


def efficiency(ranks: Sequence[RankEvents], steps: Steps, peak_flops: float | None) -> Efficiency:
    table = steps.table
    padded = table["padded_tokens"].sum()
    padding = float(1 - table["tokens"].sum() / padded) if padded else None
    if not steps.mean_seconds:
        return Efficiency(padding)
    timed = table[steps.timed]
    own = [rank.steps[: len(steps)][steps.timed] for rank in ranks]
    busy = np.array([sum(rank[f"{part}_seconds"] for part in PARTS) for rank in own])
    working = busy - np.array([rank["communication_seconds"] for rank in own])
    flops = _known(timed["flops"].mean() / steps.mean_seconds)
    data = _known(np.mean([rank["data_seconds"] for rank in own]))
    return Efficiency(
        padding_share=padding,
        data_seconds_per_step=data or None,  # it is 0 only if no loader could be timed
        communication_seconds_per_step=_known(timed["communication_seconds"].mean()),
        imbalance_seconds_per_step=_known((working.max(0) - working.mean(0)).mean()),
        reduced_bytes_per_step=_known(timed["reduced_bytes"].mean()),
        gathered_bytes_per_step=_known(timed["gathered_bytes"].mean()),
        flops_per_second=flops,
        peak_flops_share=flops / peak_flops if flops and peak_flops else None,
    )


def _known(value: float | np.floating) -> float | None:
    return float(value) if math.isfinite(value) else None
