"""The options that put `bench run` and `bench resume` on several hosts, and what they set off."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench import units
from bench.cli import output
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.cluster.coordinator import Coordinator
    from bench.cluster.node import Node
    from bench.launch.plan import Plan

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


@dataclass(frozen=True)
class Cluster:
    launcher: str | None
    nnodes: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    interface: str | None
    join_timeout: str
    sbatch_args: Sequence[str]

    def __post_init__(self) -> None:
        meets = self.node_rank is not None or self.master_addr
        if self.sbatch_args and self.launcher != "slurm":
            raise BenchError("--sbatch-arg is for a batch job. Add --launcher slurm.")
        if (self.launcher == "local" and (meets or self.nnodes)) or (self.submits and meets):
            raise BenchError(
                f"--launcher {self.launcher} takes none of torchrun's options. Drop it or them."
            )

    @property
    def submits(self) -> bool:
        return self.launcher == "slurm"

    def member(self, dry_run: bool = False) -> "Node | None":
        """This bench's place among several. Where a launcher has to start it first, this calls
        the launcher, and exits when that does."""
        from bench.cluster import slurm, torchrun

        seconds = units.parse_duration(self.join_timeout)
        if self.launcher == "local":
            return None
        if found := torchrun.member(self.interface, seconds):
            return found
        if self.launcher or self.nnodes or self.master_addr or self.node_rank is not None:
            if dry_run:
                return self._wanted(seconds)
            sys.exit(torchrun.run(self._wanted(seconds), words(), f"{__name__}:under_torchrun"))
        if not slurm.in_allocation():
            return None
        return slurm.member(self.master_port, self.interface, seconds) or sys.exit(
            slurm.run(words())
        )

    def submit(self, name: str, out: Path, dry_run: bool = False) -> None:
        from bench.cluster import slurm
        from bench.jobs.arms import without_secrets

        command = [*words("dry_run", "offline"), "--offline"]
        arguments = [*([f"--nodes={self.nnodes}"] if self.nnodes else []), *self.sbatch_args]
        if dry_run:
            shown = [without_secrets(word) for word in command]
            click.echo(slurm.script(shown, f"bench-{name}", out.absolute(), arguments), nl=False)
            return
        script = slurm.script(command, f"bench-{name}", out.absolute(), arguments)
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(f"Cannot create {out}: {error.strerror}. Choose another.") from None
        job, code = slurm.submit(script)
        output.say(f"Submitted batch job {job}. Its output goes to {out / f'slurm-{job}.log'}")
        sys.exit(code)

    def _wanted(self, seconds: float) -> "Node":
        from bench.cluster.node import Node
        from bench.cluster.torchrun import DEFAULT_PORT

        nodes = self.nnodes or 1
        if nodes > 1 and (self.node_rank is None or not self.master_addr):
            raise BenchError(
                "Several hosts need --node-rank (0 on the first) and --master-addr (its address)."
            )
        if (node := self.node_rank or 0) >= nodes:
            raise BenchError(
                f"--node-rank {node} counts from 0, and --nnodes is {nodes}. Lower it."
            )
        address, port = self.master_addr or "127.0.0.1", self.master_port or DEFAULT_PORT
        return Node(node, nodes, address, port, self.interface, seconds)


def options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one argument, `cluster`."""

    @functools.wraps(command)
    def bundled(**given: Any) -> None:
        cluster = Cluster(**{field.name: given.pop(field.name) for field in fields(Cluster)})
        command(cluster=cluster, **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), bundled)


@contextmanager
def leading(member: "Node | None", make_plan: Callable[[], "Plan"]) -> Iterator["Coordinator"]:
    """Only the first host gets inside. The others serve it, and exit when it does."""
    from bench.cluster import agent, coordinator

    if member and member.node:
        sys.exit(agent.serve(member, make_plan, output.note))
    with coordinator.led(member) as found:
        yield found


def words(*without: str) -> list[str]:
    """This command again, for the bench that a launcher starts."""
    context = click.get_current_context()
    found = [str(context.command.name)]
    for parameter in context.command.params:
        name = str(parameter.name)
        typed = context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        if not typed or name in (*_FOR_THE_LAUNCHER, *without):
            continue
        value, flag = context.params[name], parameter.opts[0]
        if isinstance(parameter, click.Argument):
            found.append(str(Path(value).absolute()))
        elif value is True:
            found.append(flag)
        else:
            found += [f"{flag}={each}" for each in (value if parameter.multiple else [value])]
    return found


def under_torchrun(command: Sequence[str], note: str) -> None:
    """The exit code goes round torchrun, which would turn any other than 0 into a traceback."""
    from bench.cli import main
    from bench.cluster.torchrun import report_to

    report_to(note)
    try:
        main(command, prog_name="bench")
    except SystemExit as ending:
        sys.stdout.flush()
        report_to(note, int(ending.code or 0))
