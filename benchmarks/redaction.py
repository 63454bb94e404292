"""The time and memory that it takes to redact a log of progress bars, with no newline in it."""

import resource
import tempfile
import time
from pathlib import Path

import click

from bench import redaction, units
from bench.launch import logs

BAR = "\r 45%|████████████▌              | 450/1000 [01:02<01:16,  7.21it/s, loss=0.1234]".encode()


@click.command(help=__doc__)
@click.option("--gigabytes", default=1.0, show_default=True)
def main(gigabytes: float) -> None:
    redaction.remember(r"train --password 'back\slash' --hub_token 0123456789abcdef", {})
    piece = BAR * 1000
    with tempfile.TemporaryDirectory() as folder:
        log, began = Path(folder, "log"), time.monotonic()
        with logs.open_log(log) as output:
            output.writelines(piece for _ in range(int(gigabytes * 1e9 / len(piece))))
        logs.catch_up(log)
        seconds, written = time.monotonic() - began, log.stat().st_size
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    click.echo(
        f"{written / 1e9:.2f} GB in {units.duration(seconds)}, with "
        f"{units.duration(used.ru_utime + used.ru_stime)} of CPU time and "
        f"{units.size(1024 * used.ru_maxrss)} of memory"
    )


if __name__ == "__main__":
    main()
