"""How often the gate is right: real experiments of a baseline, its twin, and a slowed arm.

python benchmarks/gate.py --experiments 10
python benchmarks/gate.py --experiments 2 --busy
"""

import json
import multiprocessing
import random
import subprocess
import sys
import time
from collections import Counter

import click


def come_and_go(seed: int) -> None:
    """Burn a core for 2 to 15 seconds, rest as long, and again."""
    rng = random.Random(seed)
    while True:
        end = time.monotonic() + rng.uniform(2, 15)
        while time.monotonic() < end:
            pass
        time.sleep(rng.uniform(2, 15))


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--experiments", default=10, show_default=True)
@click.option("--busy", is_flag=True, help="Run a busy process on the same cores, on and off.")
@click.option("--budget", default="5m", show_default=True, help="For each experiment.")
@click.argument("calibrate_arguments", nargs=-1, type=click.UNPROCESSED)
def main(experiments: int, busy: bool, budget: str, calibrate_arguments: tuple[str, ...]) -> None:
    command = [sys.executable, "-m", "bench", "calibrate", "--job", "smoke", "--json"]
    command += ["--set", "epochs=100", "--budget", budget]  # so that the budget sets the length
    verdicts: Counter[tuple[str, str]] = Counter()
    for number in range(1, experiments + 1):
        neighbour = multiprocessing.Process(target=come_and_go, args=(number,), daemon=True)
        if busy:
            neighbour.start()
        began = time.monotonic()
        found = json.loads(subprocess.check_output([*command, *calibrate_arguments]))
        if busy:
            neighbour.kill()
        cells = [
            f"{(time.monotonic() - began) / 60:.1f} min",
            f"spread {found['launch_spread']:.4f}",
        ]
        for arm in found["comparisons"]:
            verdicts[arm["candidate"], arm["verdict"]] += 1
            cells.append(
                "{candidate} {speed_ratio:.3f} ({low:.3f} to {high:.3f}) {verdict}".format(**arm)
            )
        click.echo(f"{number}: {', '.join(cells)}")
    for (label, verdict), count in sorted(verdicts.items()):
        click.echo(f"{label}: {count} {verdict}")


if __name__ == "__main__":
    main()
