"""The `bench` command. Command modules import their work lazily, so that --help is instant."""

from typing import Any

import click

from bench.cli.setup import setup
from bench.errors import BenchError


class _BadInput(click.ClickException):
    exit_code = 2


class _Bench(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BenchError as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Bench, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="training-stack-bench")
def main() -> None:
    """Compare distributed training stacks on the same job."""


main.add_command(setup)
