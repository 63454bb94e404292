"""What the harness costs: bench with everything collected, against a bare DDP loop."""

import click
from side_by_side import race


@click.command(help=__doc__)
@click.option("--repeats", default=6, show_default=True)
@click.option("--steps", default=60, show_default=True)
def main(repeats: int, steps: int) -> None:
    race(["ddp", "bare"], {"model": "google/bert_uncased_L-2_H-128_A-2"}, repeats, 3, steps)


if __name__ == "__main__":
    main()
