"""What watching a script costs, and how often the gate is right about scripts.

python benchmarks/script_timing.py overhead
python benchmarks/script_timing.py waits
python benchmarks/script_timing.py gate --experiments 10
"""

import math
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import click

import bench
from bench.analysis import intervals
from bench.launch.turns import balanced
from bench.report.wording import with_interval

_SCRIPT = str(Path(__file__).with_name("timed_script.py"))
_WAITS = {
    "waiting-worker": (["--helper=worker"], ["--read=0.04"]),
    "waiting-thread": (["--helper=thread"], ["--read=0.04"]),
    "busy-worker": (["--helper=worker"], ["--decode=0.04"]),
    "slow-twentieth-step": ([], ["--stall=0.4"]),
}
"""For each case, the flags of both scripts, and those that only the slow one has."""


@click.group(help=__doc__)
def main() -> None:
    pass


def _arm(label: str, flags: list[str]) -> str:
    return f'script:run="{shlex.join([sys.executable, _SCRIPT, *flags])}",label={label}'


def _own_clock(output: str) -> float:
    return float(output.rpartition("seconds a step:")[2].split()[0])


def _plain_step_seconds(flags: list[str], steps: int) -> float:
    command = [sys.executable, _SCRIPT, *flags, f"--steps={steps}"]
    return _own_clock(subprocess.check_output(command, text=True))


@main.command()
@click.option("--repeats", default=10, show_default=True)
@click.option("--steps", default=70, show_default=True)
def overhead(repeats: int, steps: int) -> None:
    """Compares a 100 ms step in a plain run with the same step under bench's default settings.

    The step is a tiny real one plus 100 ms by the clock, which the machine's drift cannot change.
    Watched alone, the script times itself. Beside a twin its own clock would count the twin's
    turns, so there the figure is bench's.
    """
    flags, ratios = ["--width=32", "--wait=0.1"], defaultdict(list)
    arms = [_arm(label, [*flags, f"--steps={steps}"]) for label in ("script", "twin")]
    for repeat in range(repeats):
        seconds = {}
        for way in balanced(["plain", "alone", "beside a twin"], repeat):
            with tempfile.TemporaryDirectory() as scratch:
                if way == "plain":
                    seconds[way] = _plain_step_seconds(flags, steps)
                elif way == "alone":
                    bench.run(arms[:1], settings={"max_steps": steps + 1}, repeat=1, out=scratch)
                    (log,) = Path(scratch).glob("*/*-r1/logs/output.log")
                    seconds[way] = _own_clock(log.read_text())
                else:
                    bench.run(arms, settings={"max_steps": steps}, repeat=1, out=scratch)
                    seconds[way] = 1 / bench.load(scratch)["steps_per_second"].mean()
        click.echo(f"{repeat + 1}: " + ", ".join(f"{x:.5f} s {way}" for way, x in seconds.items()))
        for way in ("alone", "beside a twin"):
            ratios[way].append(math.log(seconds[way] / seconds["plain"]))
    for way, logs in ratios.items():
        cost = with_interval(intervals.mean(logs).exp(), lambda ratio: f"{ratio - 1:+.2%}")
        click.echo(f"Watched {way}, a step is longer by {cost}.")


@main.command()
@click.option("--steps", default=90, show_default=True)
@click.option("--case", "names", multiple=True, type=click.Choice(list(_WAITS)))
def waits(steps: int, names: tuple[str, ...]) -> None:
    """Compares bench's default ratio with that of plain runs, for 20 ms steps that are held up."""
    for name in names or _WAITS:
        shared, own = _WAITS[name]
        quick = ["--width=32", "--wait=0.02", *shared]
        slow = [*quick, *own]
        plain = [_plain_step_seconds(flags, steps) for flags in (quick, slow, slow, quick)]
        expected = (plain[0] + plain[3]) / (plain[1] + plain[2])
        with tempfile.TemporaryDirectory() as scratch:
            arms = [_arm("quick", quick), _arm("slow", slow)]
            bench.run(arms, settings={"max_steps": steps}, out=scratch)
            (found,) = bench.compare(scratch, baseline="quick")["comparisons"]
            mode = bench.load(scratch)["mode"].iloc[0]
        ratio = found["speed_ratio"]
        click.echo(
            f"{name}: {expected:.3f} in plain runs, {ratio:.3f} in bench ({mode}), "
            f"which is {ratio / expected - 1:+.1%}"
        )


@main.command()
@click.option("--experiments", default=10, show_default=True)
@click.option("--steps", default=90, show_default=True)
@click.option("--helper", type=click.Choice(["worker", "thread"]), help="What loads the batches.")
def gate(experiments: int, steps: int, helper: str | None) -> None:
    """Runs a script, its twin and a copy that is 5% slower, in six repeats each time."""
    flags = [f"--helper={helper}"] if helper else []
    arms = [_arm("baseline", flags), _arm("twin", flags), _arm("slowed", [*flags, "--delay=0.05"])]
    verdicts: Counter[tuple[str, str]] = Counter()
    for number in range(1, experiments + 1):
        with tempfile.TemporaryDirectory() as scratch:
            bench.run(arms, settings={"max_steps": steps}, repeat=6, out=scratch)
            found = bench.compare(scratch, baseline="baseline")["comparisons"]
        verdicts.update((arm["candidate"], arm["verdict"]) for arm in found)
        cell = "{candidate} {speed_ratio:.3f} ({low:.3f} to {high:.3f}) {verdict}"
        click.echo(f"{number}: {', '.join(cell.format(**arm) for arm in found)}")
    for (label, verdict), count in sorted(verdicts.items()):
        click.echo(f"{label}: {count} {verdict}")


if __name__ == "__main__":
    main()
