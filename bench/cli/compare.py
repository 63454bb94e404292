"""`bench compare`."""

import sys
from pathlib import Path

import click

from bench.cli import options, output


@click.command()
@click.argument("path", metavar="PATH|OLD", type=output.ANY_PATH)
@click.argument("new", required=False, type=output.ANY_PATH)
@click.option("--baseline", metavar="LABEL", help="Compare the arms of one experiment with this.")
@options.thresholds
@options.allowed
@options.price
@click.option("--markdown", type=output.ANY_PATH, help="Also write Markdown to this file.")
@click.option("--junit", type=output.ANY_PATH, help="Also write JUnit XML to this file.")
@options.as_json
def compare(
    path: Path,
    new: Path | None,
    baseline: str | None,
    thresholds: tuple[str, ...],
    allowed: tuple[str, ...],
    price: float | None,
    markdown: Path | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Say what to use, and give a verdict on speed, peak memory and scores.

    \b
    bench compare PATH --baseline LABEL   arms of one experiment (the latest in PATH)
    bench compare OLD NEW                 two sets of runs, matched by job and label

    Exit code: 0 pass; 1 regression or invalid; 2 bad usage; 3 inconclusive.
    """
    from bench.analysis.judging import judge
    from bench.analysis.verdicts import EXIT_CODES
    from bench.report import decision, plain, tables, terminal, verdict_files, wording

    found = judge(path, new, baseline, thresholds, allowed, output.note)
    comparisons = found.comparisons
    decided = decision.decide(found.group, price) if found.group else None
    if markdown:
        output.write(markdown, verdict_files.as_markdown(comparisons, decided))
    if junit:
        output.write(junit, verdict_files.as_junit(comparisons))
    verdict = verdict_files.overall(comparisons)
    if as_json:
        click.echo(plain.to_json(verdict_files.as_data(comparisons, decided)), nl=False)
    else:
        if found.group and decided:
            output.say(terminal.page(*terminal.lead(found.group, decided)))
        for each in comparisons:
            rows = list(map(wording.outcome_cells, each.outcomes))
            table = tables.Table(list(verdict_files.OUTCOME_HEADER), rows)
            is_said = decided is not None and len(comparisons) == 1
            remarks = verdict_files.remarks(each, with_gap=not is_said)
            output.say(terminal.page("", verdict_files.heading(each), table, *remarks))
        output.say(f"\nVerdict: {verdict}")
    sys.exit(EXIT_CODES[verdict])
