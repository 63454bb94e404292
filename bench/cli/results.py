"""`bench show`, `bench report` and `bench export`."""

from pathlib import Path

import click

from bench.cli import options, output
from bench.errors import explain_os_errors

_paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=output.ANY_PATH)
_baseline = click.option(
    "--baseline", metavar="LABEL", help="The arm that others are held against. Default: the first."
)


@click.command()
@_paths
@options.as_json
def show(paths: tuple[Path, ...], as_json: bool) -> None:
    """Print one row per run."""
    from bench.report import plain, tables

    results = output.load(paths)
    if as_json:
        click.echo(plain.summaries_json(results), nl=False)
        return
    output.table(*tables.runs(results))
    for line in tables.run_warnings(results):
        output.say(f"Note: {line}")


@click.command()
@_paths
@_baseline
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="reports",
    show_default=True,
    help="Where the report goes.",
)
@options.price
def report(paths: tuple[Path, ...], baseline: str | None, out: Path, price: float | None) -> None:
    """Write a report, with charts.

    The files are index.html, report.md, summary.csv and summary.json.
    """
    from bench.report.document import report_on

    output.say(report_on(paths, baseline, out, price, output.note))
    output.say(f"Wrote {out / 'index.html'}")


@click.command()
@_paths
@click.option(
    "--format",
    "format_name",
    type=click.Choice(
        ["github-action-benchmark", "bencher", "bencher-v1", "tensorboard", "parquet"]
    ),
    required=True,
    help="The tool that will read it.",
)
@click.option(
    "--direction",
    type=click.Choice(["higher", "lower"]),
    default="higher",
    show_default=True,
    help="For github-action-benchmark: speed and scores (customBiggerIsBetter), or memory.",
)
@_baseline
@click.option(
    "--out",
    type=output.ANY_PATH,
    help="A file, by default standard output; for tensorboard and parquet a folder, by default "
    "exports/FORMAT.",
)
def export(
    paths: tuple[Path, ...],
    format_name: str,
    direction: str,
    baseline: str | None,
    out: Path | None,
) -> None:
    """Write results for another tool.

    tensorboard and parquet get every run, with its steps and scores. The dashboards get each
    arm's latest figures.
    """
    if format_name in ("tensorboard", "parquet"):
        return _export_tables(paths, format_name, out or Path("exports", format_name))
    from bench.analysis.groups import groups
    from bench.report import exports

    text = exports.as_text(groups(output.load(paths), baseline), format_name, direction)
    if out:
        output.write(out, text)
    else:
        click.echo(text, nl=False)


def _export_tables(paths: tuple[Path, ...], format_name: str, out: Path) -> None:
    from bench.report import frames

    write = frames.write_parquet if format_name == "parquet" else frames.write_tensorboard
    with explain_os_errors(f"Cannot write to {out}", "Choose another --out."):
        write(list(paths), out, output.note)
    output.say(f"Wrote {out}")
