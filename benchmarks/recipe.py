"""The first contestant's speed over each of the others', on distilroberta-base or another job.

A contestant is an arm, or `trainer` or `trainer-grouped` with micro_batch= and precision=.
Four fit in 24 GiB.
"""

import click
from side_by_side import DISTILROBERTA, race

from bench.jobs.load import FULL_JOB, parse_assignments


@click.command(help=__doc__)
@click.argument("contestants", nargs=-1, required=True)
@click.option("--repeats", default=3, show_default=True)
@click.option("--steps", default=2, show_default=True, help="Timed, after one that is not.")
@click.option("--job", help="Such as sft-smollm2.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True)
def main(
    contestants: tuple[str, ...],
    repeats: int,
    steps: int,
    job: str | None,
    overrides: tuple[str, ...],
) -> None:
    settings = ({} if job else {"model": DISTILROBERTA}) | parse_assignments(overrides)
    race(contestants, settings, repeats, 1, steps, job or FULL_JOB)


if __name__ == "__main__":
    main()
