"""Measure the main job on one GPU in under 8 minutes, and write DIR/gpu.json.

The weights are drawn at random, so only the model's configuration and tokenizer are needed. The
file is rewritten after every launch, and a part that fails or hangs loses no other part. The exit
code is 1 unless every part completed. `--only settings --seconds 1800` runs one part for longer.

\b
preparation  The machine, the versions, the job, the peak FLOP/s, and each missing stack.
main         Samples/s, peak memory and share of the peak FLOP/s, for ddp and a Trainer script.
probe        How far the probes of correct arms are from ddp's, in 16 bits.
twin         The speed ratio of two identical arms in lockstep, over 3 repeats.
settings     The figures of `main` for each execution setting and each other stack.

In `main` and `settings`, a figure is from one launch, timed from outside for about 4 seconds after
6 steps, so it has no interval. `speed_ratio` is against the part's first launch. Trained weights
may round otherwise than these, so the probe's deviation is only a guide. The aim on one H100 is
1,000 windows/s, and twice the speed of the Trainer script.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import gpu_parts
from deadlines import PartFailed, within
from side_by_side import TRAIN

from bench.store.write import now

PARTS = {
    "main": (gpu_parts.main_job, 0.25),
    "probe": (gpu_parts.probe_deviation, 0.25),
    "twin": (gpu_parts.twin_ratio, 0.2),
    "settings": (gpu_parts.setting_effects, 1.0),
}
"""Most valuable first, each with the largest share of the time that it may take."""
_PREPARATION_SHARE = 0.4


class Report:
    """The JSON file. It is whole whenever this program is killed."""

    def __init__(self, path: Path, rehearsal: bool) -> None:
        self._path = path
        self.data: dict[str, Any] = {"created": now(), "rehearsal": rehearsal, "parts": {}}

    def run(self, name: str, seconds: float, part: Callable[[], Iterator[dict[str, Any]]]) -> None:
        """A part yields all its figures so far, and the last ones are kept."""
        began, outcome = time.monotonic(), dict[str, Any](status="completed")
        self.update(name, status="running")
        try:
            for figures in within(seconds, part):
                self.update(name, **figures)
        except PartFailed as error:
            outcome = {"status": "failed", "error": str(error)}
        except TimeoutError as error:
            outcome = {"status": "timed_out", "error": str(error)}
        else:
            launches = self.data["parts"][name].get("launches", {})
            if failed := [label for label, each in launches.items() if "error" in each]:
                outcome = {"status": "failed", "error": f"These failed: {'; '.join(failed)}."}
        self.update(name, **outcome, seconds=round(time.monotonic() - began, 1))
        click.echo(f"{name}: {' '.join(outcome.values())} ({time.monotonic() - began:.0f} s)")

    def update(self, name: str, **figures: Any) -> None:
        self.data["parts"].setdefault(name, {}).update(figures)
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        draft.rename(self._path)


@click.command(help=__doc__)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--rehearse", is_flag=True, help="Run every part at a small size on the CPU.")
@click.option(
    "--train",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="A SQuAD 2.0 file. Default: the tests' file if it is there, or else the job's own data "
    "(synthetic data in a rehearsal).",
)
@click.option(
    "--model",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A folder with RoBERTa-large's config.json and tokenizer. Default: from bench's cache.",
)
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="Run just this part.")
@click.option(
    "--seconds",
    type=click.IntRange(1),
    default=465,
    show_default=True,
    help="The time for all parts together.",
)
def main(
    out: Path,
    rehearse: bool,
    train: str | None,
    model: str | None,
    only: tuple[str, ...],
    seconds: int,
) -> None:
    deadline, out = time.monotonic() + seconds, out.absolute()
    if (out / "gpu.json").exists() or (out / "launches").exists():
        raise click.ClickException(f"{out} holds an earlier measurement. Give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    # The Trainer would spread itself over every GPU that it sees.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if rehearse else first_gpu
    train = train or (str(TRAIN.resolve()) if TRAIN.exists() else None)

    report, chosen = Report(out / "gpu.json", rehearse), [n for n in PARTS if n in (only or PARTS)]
    setup = gpu_parts.SetupFile(out / "launches")
    prepare = partial(gpu_parts.prepare, setup, model, train, rehearse)
    report.run("preparation", seconds * _PREPARATION_SHARE, prepare)
    for name in chosen:
        part, share = PARTS[name]
        left = deadline - time.monotonic()
        if report.data["parts"]["preparation"]["status"] != "completed":
            report.update(name, status="not_started", error="The preparation did not complete.")
        elif left <= 0:
            report.update(name, status="not_started", error="No time was left. Raise --seconds.")
        else:
            limit = left if name == chosen[-1] else min(left, seconds * share)
            report.run(name, limit, partial(part, setup.read()))
    click.echo(out / "gpu.json")
    sys.exit(any(part["status"] != "completed" for part in report.data["parts"].values()))


if __name__ == "__main__":
    main()
