"""The options that put `bench run` and `bench resume` on several hosts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from bench.cluster.launchers import ClusterOptions

_OPTIONS = [
    click.option(
        "--launcher",
        type=click.Choice(["local", "torchrun", "slurm"]),
        help="slurm submits a batch job. Default: torchrun with --nnodes, srun inside a Slurm "
        "allocation, and otherwise local.",
    ),
    click.option("--nnodes", type=click.IntRange(1), help="The number of hosts."),
    click.option("--node-rank", type=click.IntRange(0), help="torchrun: this host's, from 0."),
    click.option("--master-addr", metavar="HOST", help="torchrun: the address of host 0."),
    click.option(
        "--master-port",
        type=click.IntRange(1, 65534),
        help="On host 0. torchrun takes this and the next; its default is 29500.",
    ),
    click.option(
        "--interface", metavar="NAME", help="For gradients. Default: the one that leads to host 0."
    ),
    click.option(
        "--join-timeout",
        metavar="5m",
        default="5m",
        help="How long to wait for the other hosts. Default: 5m.",
    ),
    click.option(
        "--sbatch-arg",
        "sbatch_args",
        metavar="OPTION",
        multiple=True,
        help="For sbatch, as in --sbatch-arg=--time=2:00:00. Repeatable.",
    ),
]
_FOR_THE_LAUNCHER = ("launcher", "nnodes", "node_rank", "master_addr", "sbatch_args")


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options to a command, which gets them as the one argument `cluster`."""

    @functools.wraps(command)
    def bundled(**given: Any) -> None:
        cluster = take_cluster_options(given, _words())
        command(cluster=cluster, **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), bundled)


def take_cluster_options(given: dict[str, Any], command: Sequence[str]) -> "ClusterOptions":
    """Removes these options from a command's parsed arguments, and returns them."""
    from bench.cluster.launchers import ClusterOptions

    own = {field.name: given.pop(field.name) for field in fields(ClusterOptions)[1:]}
    return ClusterOptions(command, **own)


def _words() -> list[str]:
    """Returns the current command again, for the bench that a launcher starts."""
    context = click.get_current_context()
    found = ["bench", str(context.command.name)]
    for parameter in context.command.params:
        name = str(parameter.name)
        typed = context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        if not typed or name in _FOR_THE_LAUNCHER:
            continue
        value, flag = context.params[name], parameter.opts[0]
        if isinstance(parameter, click.Argument):
            found.append(str(Path(value).absolute()))
        elif isinstance(value, bool):
            found.append(flag if value else parameter.secondary_opts[0])
        else:
            found += [f"{flag}={each}" for each in (value if parameter.multiple else [value])]
    return found
