"""Decoding and scoring the whole dev set, as a share of the time of its forward passes.

With --every N, only every Nth batch goes through the model and that time is scaled up by tokens.
The others get random logits. All of them are decoded and scored.
"""

import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import torch
import transformers
from side_by_side import DEV, DISTILROBERTA

from bench.analysis import intervals
from bench.jobs.load import read_job
from bench.planning import assets
from bench.report.wording import with_interval
from bench.tasks.load import load_task
from bench.tasks.squad.training import SquadWorkload
from bench.worker.protocol import Batch

BATCH = 12


@click.command(help=__doc__)
@click.option("--repeats", default=3, show_default=True)
@click.option("--every", default=1, show_default=True)
def main(repeats: int, every: int) -> None:
    settings = {"model": DISTILROBERTA, "data.eval": str(DEV), "max_steps": 0}
    job = read_job("squad2-roberta-large").updated(settings, "").checked()
    prepared = assets.prepare(job)
    assert prepared.eval
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(prepared.state.folder).eval()
    workload = SquadWorkload(prepared.eval.folder, job.values())
    lengths = workload.lengths(np.arange(len(workload)))
    batches = np.split(np.argsort(-lengths), range(BATCH, len(lengths), BATCH))
    shares = []
    for repeat in range(repeats):
        forward = decoding = tokens = 0.0
        spans = []
        for number, indices in enumerate(batches):
            shape = (len(indices), int(lengths[indices].max()))
            outputs = SimpleNamespace(
                start_logits=torch.randn(shape), end_logits=torch.randn(shape)
            )
            if number % every == (repeat + 1) * every // (repeats + 1):
                inputs, began = workload.collate(indices, shape[1]).inputs, time.perf_counter()
                with torch.no_grad():
                    outputs = model(**inputs)
                forward += time.perf_counter() - began
                tokens += lengths[indices].sum()
            began = time.perf_counter()
            spans.append(workload.predict(outputs, Batch({}, {}), indices))
            decoding += time.perf_counter() - began
        with tempfile.TemporaryDirectory() as scratch:
            began, file = time.perf_counter(), Path(scratch, "spans.npy")
            np.save(file, np.concatenate(spans))
            scores = load_task("squad").score(job, prepared.eval, [file], file.parent)
            decoding += time.perf_counter() - began
        forward *= lengths.sum() / tokens
        shares.append(decoding / forward)
        click.echo(f"{scores['total']} questions: {decoding:.1f} s against {forward:.0f} s")
    click.echo(with_interval(intervals.geometric_mean(shares), "{:.2%}".format))


if __name__ == "__main__":
    main()
