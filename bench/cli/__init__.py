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

_BY_PURPOSE: dict[str, list[click.Command]] = {
    "Compare scripts or stacks": [check.check, run.run, resume.resume],
    "Find out why, and get faster": [explain.explain, tune.tune, bisect.bisect],
    "Gate changes in CI": [compare.compare, nightly.nightly, calibrate.calibrate],
    "Read results": [
        results.report,
        results.show,
        results.export,
        imports.import_logs,
        score.score,
    ],
    "Set up": [inventory.doctor, setup.setup, inventory.fetch, inventory.stacks, inventory.jobs],
}


class _Bench(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for purpose, commands in _BY_PURPOSE.items():
            with formatter.section(purpose):
                formatter.write_dl(
                    [(f"{each.name:{width}}", each.get_short_help_str(100)) for each in commands]
                )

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
    """Compare two ways of training: do they do the same work, which is faster, and why?

    \b
    bench check --script "python old.py" --script "python new.py"
    bench check --script "python train.py" --against main
    bench run --stack horovod --stack ddp
    """


for _commands in _BY_PURPOSE.values():
    for _command in _commands:
        main.add_command(_command)
