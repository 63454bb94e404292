"""`bench calibrate`."""

import dataclasses
import sys
from typing import Any

import click

from bench import units
from bench.cli import options, output


@click.command()
@options.job
@options.one_arm
@options.workers
@click.option(
    "--repeat", type=click.IntRange(2), default=6, show_default=True, help="Launches per arm."
)
@click.option(
    "--delay",
    type=click.FloatRange(0, 10, min_open=True),
    default=0.05,
    show_default=True,
    help="The share of each step's time that the slowed arm adds.",
)
@click.option("--threshold", default="0.03", show_default=True, help="Your gate's, for speed.")
@options.overrides
@options.mode
@click.option("--budget", metavar="20m", help="Shorten the job to fit this time.")
@options.results
@options.offline
@options.as_json
def calibrate(stack: str, delay: float, threshold: str, as_json: bool, **given: Any) -> None:
    """Find the smallest change in speed that shows on this machine.

    Runs one arm three times over: as `baseline`, as its `twin`, and `slowed` by a known delay.
    """
    from bench.analysis.calibration import resolution
    from bench.analysis.verdicts import MOST_REPEATS, parse_rules
    from bench.experiment.calibrate import calibrate
    from bench.planning.request import RunOptions
    from bench.report import plain, verdict_files, wording

    rules = parse_rules([f"speed={threshold}"])
    done = calibrate(RunOptions(stacks=[stack], name="calibrate", **given), delay, rules)
    twin, slowed = done.twin, done.slowed
    if "invalid" in (twin.verdict, slowed.verdict):
        output.note("\n".join(dict.fromkeys(wording.reasons(twin) + wording.reasons(slowed))))
        sys.exit(1)
    ratios = twin.log_speed_ratios
    limit = rules.metrics["speed"].threshold
    found = resolution(ratios, limit)

    if as_json:
        data = dataclasses.asdict(found) | {"repeats": len(ratios), "threshold": limit}
        data |= {"delay": delay, "path": str(done.folder)}
        data["comparisons"] = verdict_files.as_data([twin, slowed])["comparisons"]
        click.echo(plain.to_json(data), nl=False)
        return
    output.table(
        ["Arm", "True speed ratio", "Measured (95% interval)", "Limit", "Verdict"],
        [
            [
                comparison.candidate,
                f"{truth:.3f}",
                *wording.outcome_cells(comparison.outcomes[0])[1:],
            ]
            for comparison, truth in ((twin, 1), (slowed, 1 / (1 + delay)))
        ],
    )
    for line in wording.warnings(twin):
        output.say(f"Note: {line}")
    output.say(
        f"\nThe ratio of identical arms varies by {units.percent(found.launch_spread)} from launch "
        f"to launch.\nWith {len(ratios)} repeats, the smallest change that this machine resolves "
        f"is {units.percent(found.smallest_change)}.\nA {units.percent(limit)} threshold needs "
        f"{found.repeats_needed or f'more than {MOST_REPEATS}'} repeats."
    )
