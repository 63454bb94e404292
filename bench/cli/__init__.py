"""The `bench` command. Command modules import their work lazily, so that --help is instant."""

from typing import Any

import click

from bench.cli import (
    calibrate,
    compare,
    explain,
    imports,
    inventory,
    results,
    resume,
    run,
    score,
    setup,
)
from bench.errors import BenchError
from bench.units import printable


class _Bench(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BenchError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(run.INTERRUPTED)


@click.group(
    cls=_Bench, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="training-stack-bench")
def main() -> None:
    """Compare distributed training stacks on the same job."""


for _command in (
    run.run,
    resume.resume,
    imports.import_logs,
    results.show,
    results.report,
    results.export,
    compare.compare,
    explain.explain,
    calibrate.calibrate,
    score.score,
    inventory.fetch,
    inventory.doctor,
    inventory.stacks,
    inventory.jobs,
    setup.setup,
):
    main.add_command(_command)
