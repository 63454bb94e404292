"""Options that several commands share."""

from pathlib import Path

import click

job = click.option(
    "--job",
    metavar="NAME|FILE",
    help="A built-in job or a TOML file. Default: squad2-roberta-large on GPUs, else smoke.",
)
overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a job key. Repeatable."
)
workers = click.option(
    "--workers", type=click.IntRange(1), help="Ranks per arm. Default: one per GPU, or 2 on a CPU."
)
mode = click.option(
    "--mode",
    type=click.Choice(["sequential", "lockstep"]),
    help="Run arms one after another, or alive together and in turns. Default: the job's on a "
    "CPU, sequential on GPUs.",
)
results = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="results",
    show_default=True,
    help="The results folder.",
)
offline = click.option("--offline", is_flag=True, help="Use only the cache; see `bench fetch`.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
