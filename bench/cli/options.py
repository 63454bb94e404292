"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bench.errors import BenchError


class WithScripts(click.Command):
    """Rewrites each --script as a --stack, so that the arms keep the order in which they came."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from bench.jobs.arms import script_arm

        words, rewritten = iter(args), []
        for word in words:
            flag, equals, value = word.partition("=")
            if flag == "--script" and (equals or (value := next(words, ""))):
                rewritten += ["--stack", script_arm(value)]
            else:
                rewritten.append(word)
        rest = super().parse_args(ctx, rewritten)
        if not ctx.params["stacks"] and not ctx.resilient_parsing:
            raise BenchError('Name what to run, with --script "python train.py" or --stack ddp.')
        return rest


def repeats(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise click.BadParameter(f"{text!r} is neither auto nor a whole number from 1.")
    return int(text)


def arms(command: Any) -> Any:
    script = click.option(
        "--script",
        metavar="COMMAND",
        multiple=True,
        expose_value=False,
        help="The command that launches your own PyTorch script, once per arm. It is short for "
        "--stack 'script:run=\"COMMAND\"', which also takes label, cwd, python, env.NAME "
        "and remedy.NAME.",
    )
    stack = click.option(
        "--stack",
        "stacks",
        metavar="ARM",
        multiple=True,
        help="NAME[:key=value,...], once per arm. Keys: label, python, env.NAME, workers, the "
        "runner's options, or any job key.",
    )
    return script(stack(command))


def one_arm(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --stack and --script, and passes either on as `stack`."""

    @functools.wraps(command)
    def with_arm(stack: str | None, script: str | None, **given: Any) -> None:
        from bench.jobs.arms import script_arm

        if stack is not None and script is not None:
            raise BenchError("Give either --stack or --script.")
        command(stack=(stack or "ddp") if script is None else script_arm(script), **given)

    script = click.option(
        "--script", metavar="COMMAND", help="Your own script, in place of --stack."
    )
    stack = click.option("--stack", metavar="ARM", help="The arm to run.  [default: ddp]")
    return stack(script(with_arm))


def with_writes(given: dict[str, Any]) -> dict[str, Any]:
    """Turns `--allow writes` into `--writable /`."""
    if "writes" not in given["allowed"]:
        return given
    others = tuple(word for word in given["allowed"] if word != "writes")
    return given | {"writable": (Path("/"),), "allowed": others}


def writable(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def translated(**given: Any) -> None:
        command(**with_writes(given))

    return click.option(
        "--writable",
        metavar="PATH",
        multiple=True,
        type=click.Path(path_type=Path),
        help="A folder that scripts may really change. All their other writes are thrown away, "
        "unless you give --allow writes. Repeatable.",
    )(translated)


allow_writes = click.option(
    "--allow",
    "allowed",
    type=click.Choice(["writes"]),
    multiple=True,
    help="Run scripts with no protection of your files.",
)
against = click.option(
    "--against",
    metavar="REV",
    help="Compare one script in the working tree, uncommitted changes included, with this git "
    "revision.",
)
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
    help="Run arms one after another, or alive together and in turns. Default: sequential on "
    "GPUs. On a CPU, lockstep for scripts, and otherwise the job's.",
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
price = click.option(
    "--price",
    type=click.FloatRange(0, 1e9),
    metavar="PER_HOUR",
    help="What an hour of the whole machine costs, in any currency. Adds costs and savings.",
)
thresholds = click.option(
    "--threshold",
    "thresholds",
    metavar="X|METRIC=X",
    multiple=True,
    help="The loss that is tolerated. Defaults: speed=0.03, peak_memory=0.10, exact=1, f1=1; "
    "for the scores of other tasks 0.01, or 1% if that is more.",
)
allowed = click.option(
    "--allow",
    "allowed",
    metavar="KEY",
    multiple=True,
    help="A recipe key or a script's cause that may differ, `unknown` parity, or another "
    "`machine`.",
)
