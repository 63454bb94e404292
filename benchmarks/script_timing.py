"""What watching a script costs, and how often the gate is right about scripts.

python benchmarks/script_timing.py overhead
python benchmarks/script_timing.py gate --experiments 10
"""

import math
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

import bench
from bench.analysis import intervals
from bench.launch.turns import balanced
from bench.report.wording import with_interval

_SCRIPT = str(Path(__file__).with_name("timed_script.py"))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--repeats", default=10, show_default=True)
@click.option("--steps", default=65, show_default=True)
@click.option(
    "--mode", default="sequential", help="In lockstep, that clock also counts the pauses."
)
def overhead(repeats: int, steps: int, mode: str) -> None:
    """Compares the script's own clock for a 100 ms step, with and without the observer.

    The step is a tiny real one plus 100 ms by the clock, which the machine's drift cannot change.
    """
    ratios = []
    for repeat in range(repeats):
        seconds = {}
        for observed in balanced([False, True], repeat):
            with tempfile.TemporaryDirectory() as scratch:
                clock = Path(scratch, "clock")
                command = [sys.executable, _SCRIPT, "--width=32", "--wait=0.1", f"--clock={clock}"]
                command.append(f"--steps={steps}")
                if observed:
                    limit = {"max_steps": steps + 1}
                    script = shlex.join(command)
                    bench.run(scripts=script, settings=limit, repeat=1, mode=mode, out=scratch)
                else:
                    subprocess.run(command, check=True)
                seconds[observed] = float(clock.read_text())
        click.echo(f"{repeat + 1}: {seconds[False]:.5f} s alone, {seconds[True]:.5f} s observed")
        ratios.append(math.log(seconds[True] / seconds[False]))
    cost = with_interval(intervals.mean(ratios).exp(), lambda ratio: f"{ratio - 1:+.2%}")
    click.echo(f"The observer lengthens a step by {cost}.")


@main.command()
@click.option("--experiments", default=10, show_default=True)
@click.option("--steps", default=90, show_default=True)
def gate(experiments: int, steps: int) -> None:
    """Runs a script, its twin and a copy that is 5% slower, in six lockstep repeats each time."""
    arms = [
        f'script:run="{shlex.join([sys.executable, _SCRIPT, *flags])}",label={label}'
        for label, flags in (("baseline", []), ("twin", []), ("slowed", ["--delay=0.05"]))
    ]
    verdicts: Counter[tuple[str, str]] = Counter()
    for number in range(1, experiments + 1):
        with tempfile.TemporaryDirectory() as scratch:
            bench.run(arms, settings={"max_steps": steps}, repeat=6, mode="lockstep", out=scratch)
            found = bench.compare(scratch, baseline="baseline")["comparisons"]
        verdicts.update((arm["candidate"], arm["verdict"]) for arm in found)
        cell = "{candidate} {speed_ratio:.3f} ({low:.3f} to {high:.3f}) {verdict}"
        click.echo(f"{number}: {', '.join(cell.format(**arm) for arm in found)}")
    for (label, verdict), count in sorted(verdicts.items()):
        click.echo(f"{label}: {count} {verdict}")


if __name__ == "__main__":
    main()
