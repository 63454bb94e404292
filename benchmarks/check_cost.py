"""What `bench check` costs, against what the script needs to start and take as many steps.

python benchmarks/check_cost.py --millions 40 --millions 400
"""

import json
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from bench.wire.observed import ALIGNED_STEPS

_SCRIPT = [sys.executable, str(Path(__file__).with_name("sized_script.py"))]
_BENCH = str(Path(sys.executable).with_name("bench"))


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def _measured(command: list[str]) -> Cost:
    """The memory is the resident size of the command and all of its descendants together."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.1)
    if process.returncode:
        raise click.ClickException(f"{shlex.join(command)} exited with {process.returncode}")
    return Cost(time.monotonic() - began, peak, process.stdout.read())


def _check(millions: int) -> tuple[Cost, int]:
    """Also returns the steps that the script took, in all of the check's launches."""
    script = shlex.join([*_SCRIPT, str(millions), "1000"])
    cost = _measured([_BENCH, "check", "--script", script, "--json"])
    (found,) = json.loads(cost.output)["comparisons"]
    return cost, found["compared_steps"] + ALIGNED_STEPS


@click.command(help=__doc__)
@click.option("--millions", multiple=True, type=int, default=(40, 400), show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(millions: tuple[int, ...], repeats: int) -> None:
    for size in millions:
        times, memories = [], []
        for _ in range(repeats):
            checked, steps = _check(size)
            plain = _measured([*_SCRIPT, str(size), str(steps)])
            times.append(checked.seconds / plain.seconds)
            memories.append(checked.peak_bytes / plain.peak_bytes)
            click.echo(
                f"{size}M, {steps} steps: {checked.seconds:.1f} s against {plain.seconds:.1f} s, "
                f"{checked.peak_bytes / 2**30:.2f} GiB against {plain.peak_bytes / 2**30:.2f} GiB"
            )
        click.echo(
            f"{size}M, medians: {statistics.median(times):.2f} times the time, "
            f"{statistics.median(memories):.2f} times the memory"
        )


if __name__ == "__main__":
    main()
