"""Predicts this rank's share of the evaluation data."""

from pathlib import Path

import numpy as np
import torch

from bench.wire.channel import Heartbeat
from bench.wire.events import EventFile
from bench.wire.rank_config import RankConfig
from bench.worker import stream
from bench.worker.protocol import Runner, Workload
from bench.worker.step import autocast


def evaluate(
    config: RankConfig,
    runner: Runner,
    workload: Workload,
    events: EventFile,
    heartbeat: Heartbeat,
    output: Path,
) -> None:
    place = runner.place
    # Batches of like length pad least, and with the longest first a lack of memory shows at once.
    indices = np.argsort(-workload.lengths(np.arange(len(workload))), kind="stable")
    size = config.job["micro_batch"] * place.size
    results = []
    runner.model.eval()
    for first in range(0, len(indices), size):
        own = indices[first : first + size][place.rank :: place.size]
        # A sharded model needs every rank in every pass, so one with nothing left repeats a sample.
        run = own if len(own) else indices[-1:]
        batch = stream.to_device(stream.collate(workload, run, config), place.device)
        with torch.no_grad(), autocast(config):
            outputs = runner.model(**batch.inputs)
        results.append(workload.predict(outputs, batch, run)[: len(own)])
        heartbeat.beat()
        done = min(first + size, len(indices))
        if 100 * done // len(indices) > 100 * first // len(indices):
            events.write("evaluating", share=round(done / len(indices), 4))
    runner.after_evaluation()
    runner.model.train()
    np.save(output, np.concatenate(results))
