"""The `bench` command. Command modules import their work lazily, so that --help is instant."""

import itertools
import re
from typing import Any

import click

from bench.cli import (
    bisect,
    calibrate,
    check,
    compare,
    explain,
    imports,
    inventory,
    nightly,
    results,
    resume,
    run,
    score,
    setup,
    tune,
)
from bench.errors import BenchError, require_utf8
from bench.exits import exit_on_error, outlive_closed_pipes


class _Bench(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Only a list of arguments may be empty. Many options would take that for their default."""
        for before, word in itertools.pairwise(args):
            require_utf8(word)
            if before in ("--run-args", "--compare-args"):
                continue
            if not word.strip() or re.fullmatch(r"--[\w-]+=\s*", word):
                flag = word.strip("= ") or (before if re.fullmatch(r"--[\w-]+", before) else "")
                raise BenchError(
                    f"{f'The value after {flag}' if flag else 'An argument'} is empty, perhaps "
                    "from a shell variable that is not set. Give a value, or leave it out."
                )
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        outlive_closed_pipes()
        with exit_on_error():
            return super().invoke(ctx)


@click.group(
    cls=_Bench, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="training-stack-bench")
def main() -> None:
    """Compare two ways of training: did they do the same work, and which is faster?"""


for _command in (
    run.run,
    check.check,
    resume.resume,
    imports.import_logs,
    results.show,
    results.report,
    results.export,
    compare.compare,
    tune.tune,
    bisect.bisect,
    explain.explain,
    calibrate.calibrate,
    nightly.nightly,
    score.score,
    inventory.fetch,
    inventory.doctor,
    inventory.stacks,
    inventory.jobs,
    setup.setup,
):
    main.add_command(_command)
