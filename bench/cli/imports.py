"""`bench import`."""

import shlex
from pathlib import Path

import click

from bench import units
from bench.cli import options, output


@click.command("import")
@click.argument("paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True, type=output.ANY_PATH)
@click.option(
    "--set",
    "given",
    metavar="KEY=VALUE",
    multiple=True,
    help="Fill in what the logs do not say: label, stack, job, machine, workers, global_batch, "
    "micro_batch, precision or padding. Repeatable.",
)
@click.option(
    "--column",
    "named",
    metavar="ROLE=NAME",
    multiple=True,
    help="Name a column of a table or a TensorBoard tag: step, elapsed_seconds, step_seconds, "
    "interval_seconds, timestamp, loss, samples, samples_per_second, arm or score. Repeatable.",
)
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="Read the lines that match, with groups named for the roles of --column, such as "
    r"'step (?P<step>\d+) took (?P<step_seconds>[\d.]+)'. Repeatable.",
)
@options.results
@options.as_json
def import_logs(
    paths: tuple[Path, ...],
    given: tuple[str, ...],
    named: tuple[str, ...],
    patterns: tuple[str, ...],
    out: Path,
    as_json: bool,
) -> None:
    """Turn other tools' training logs into runs.

    The format is told from the content: GluonNLP, Hugging Face, torchdistill, MLPerf,
    Megatron-LM, torchtitan, DeepSpeed, Horovod's benchmark, dllogger, nanoGPT, TensorBoard event
    files, or a table of steps as CSV or JSON Lines.
    """
    from bench.importers import columns, reading, storing
    from bench.jobs.load import parse_assignments
    from bench.report import plain, tables

    settings = storing.check_given(parse_assignments(given))
    roles = parse_assignments(named, "--column", "ROLE=NAME, such as step=iteration")
    columns.check_roles(roles)
    stored = storing.store(reading.read_paths(paths, roles, output.note, patterns), settings, out)
    results = output.load(each.folder for each in stored)
    outcomes = [each.outcome for each in stored]
    message = f"Imported {units.count(outcomes.count('imported'), 'run')} into {out}."
    if there := len(outcomes) - outcomes.count("imported"):
        updated = outcomes.count("updated")
        message += f" {there} there already{f', {updated} of them updated' if updated else ''}."
    if as_json:
        output.note(message)
        click.echo(plain.summaries_json(results), nl=False)
        return
    output.table(*tables.runs(results))
    for line in tables.run_warnings(results):
        output.say(f"Note: {line}")
    output.say(f"{message} For charts: bench report {shlex.quote(str(out))}")
