"""`bench compare`."""

import sys
from pathlib import Path

import click

from bench.cli import options, output


@click.command()
@click.argument("path", metavar="PATH|OLD", type=output.ANY_PATH)
@click.argument("new", required=False, type=output.ANY_PATH)
@click.option("--baseline", metavar="LABEL", help="Compare the arms of one experiment with this.")
@click.option(
    "--threshold",
    "thresholds",
    metavar="X|METRIC=X",
    multiple=True,
    help="The loss that is tolerated. Defaults: speed=0.03, peak_memory=0.10, exact=1, f1=1; "
    "for the scores of other tasks 0.01, or 1% if that is more.",
)
@click.option(
    "--allow",
    "allowed",
    metavar="KEY",
    multiple=True,
    help="A recipe key or a script's cause that may differ, `unknown` parity, or another "
    "`machine`.",
)
@click.option("--markdown", type=output.ANY_PATH, help="Also write Markdown to this file.")
@click.option("--junit", type=output.ANY_PATH, help="Also write JUnit XML to this file.")
@options.as_json
def compare(
    path: Path,
    new: Path | None,
    baseline: str | None,
    thresholds: tuple[str, ...],
    allowed: tuple[str, ...],
    markdown: Path | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Give a verdict on speed, peak memory and scores.

    \b
    bench compare PATH --baseline LABEL   arms of one experiment (the latest in PATH)
    bench compare OLD NEW                 two sets of runs, matched by job and label

    Exit code: 0 pass; 1 regression or invalid; 2 bad usage; 3 inconclusive.
    """
    from bench.analysis.judging import judge
    from bench.analysis.verdicts import EXIT_CODES
    from bench.report import plain, verdict_files, wording

    comparisons = judge(path, new, baseline, thresholds, allowed, output.note)
    if markdown:
        output.write(markdown, verdict_files.as_markdown(comparisons))
    if junit:
        output.write(junit, verdict_files.as_junit(comparisons))
    verdict = verdict_files.overall(comparisons)
    if as_json:
        click.echo(plain.to_json(verdict_files.as_data(comparisons)), nl=False)
    else:
        for comparison in comparisons:
            output.say(f"\n{verdict_files.heading(comparison)}")
            output.table(
                verdict_files.OUTCOME_HEADER, map(wording.outcome_cells, comparison.outcomes)
            )
            for line in verdict_files.remarks(comparison):
                output.say(line)
        output.say(f"\nVerdict: {verdict}")
    sys.exit(EXIT_CODES[verdict])
