"""How close a --budget run's projection comes to the time that the whole job takes.

Shortened and whole runs alternate, so that the machine's drift falls on both alike.
"""

import json
import subprocess
import sys
import tempfile
from statistics import geometric_mean

import click

BENCH = [sys.executable, "-m", "bench"]


def measure(figure: str, arguments: list[str]) -> tuple[float, int]:
    """The figure's geometric mean over an experiment's runs, and the steps of them all."""
    with tempfile.TemporaryDirectory() as out:
        run = [*BENCH, "run", "--stack", "ddp", "--out", out, *arguments]
        subprocess.run(run, check=True, stdout=sys.stderr)
        runs = json.loads(subprocess.check_output([*BENCH, "show", out, "--json"]))
    return geometric_mean(run[figure] for run in runs), sum(run["steps"] for run in runs)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--pairs", default=2, show_default=True)
@click.option("--budget", default="45s", show_default=True)
@click.argument("job_arguments", nargs=-1, type=click.UNPROCESSED)
def main(pairs: int, budget: str, job_arguments: tuple[str, ...]) -> None:
    job = list(job_arguments) or ["--job", "smoke", "--set", "epochs=10"]
    sides = {
        "projected_train_seconds": [*job, "--budget", budget, "--set", "max_eval_examples=0"],
        "train_seconds": [*job, "--repeat", "1"],
    }
    for number in range(pairs):
        order = list(sides)[:: -1 if number % 2 else 1]
        found = {figure: measure(figure, sides[figure]) for figure in order}
        (projected, sampled), (actual, steps) = (found[figure] for figure in sides)
        click.echo(
            f"{number + 1}: projected {projected:.1f} s from {sampled} steps; the whole {steps} "
            f"steps took {actual:.1f} s; error {projected / actual - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
