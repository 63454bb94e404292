"""`bench compare`."""

import sys
from pathlib import Path

import click

from bench.cli import options, output
from bench.errors import BenchError, suggest


@click.command()
@click.argument("path", metavar="PATH|OLD", type=output.ANY_PATH)
@click.argument("new", required=False, type=output.ANY_PATH)
@click.option("--baseline", metavar="LABEL", help="Compare the arms of one experiment with this.")
@click.option(
    "--threshold",
    "thresholds",
    metavar="X|METRIC=X",
    multiple=True,
    help="The loss that is tolerated. Defaults: speed=0.03, peak_memory=0.10, exact=1, f1=1.",
)
@click.option(
    "--allow",
    "allowed",
    metavar="KEY",
    multiple=True,
    help="A recipe key that may differ, `unknown` parity, or another `machine`.",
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
    """Give a verdict on speed, peak memory and EM/F1.

    \b
    bench compare PATH --baseline LABEL   arms of one experiment (the latest in PATH)
    bench compare OLD NEW                 two sets of runs, matched by label

    Exit code: 0 pass; 1 regression or invalid; 2 bad usage; 3 inconclusive.
    """
    from bench.analysis.arms import latest_experiment
    from bench.analysis.compare import compare_experiment, compare_sets
    from bench.analysis.comparison import Rules
    from bench.analysis.verdicts import EXIT_CODES, metrics_with
    from bench.report import plain, verdict_files, wording
    from bench.store.read import read_experiments

    if (new is None) == (baseline is None):
        raise BenchError("Write `bench compare PATH --baseline LABEL` or `bench compare OLD NEW`.")
    rules = Rules(metrics_with(thresholds), allowed)
    results = output.load([path], strict=True)
    known = {"unknown", "machine", *(key for run in results for key in run.record.recipe)}
    for key in set(allowed) - known:
        raise BenchError(f"--allow {key}: not a recipe key. {suggest(key, known)}")
    if new:
        candidates = output.load([new], strict=True)
        if not (latest := latest_experiment(candidates, read_experiments(new).values())).runs:
            raise BenchError(f"{latest.id} in {new} has no runs. Resume it, or remove it.")
        comparisons = compare_sets(results, candidates, rules)
    else:
        latest = latest_experiment(results, read_experiments(path).values())
        output.note(f"Experiment {latest.id}")
        comparisons = compare_experiment(latest, baseline or "", rules)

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
