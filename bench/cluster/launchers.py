"""Chooses how bench reaches the other hosts: through torchrun, through Slurm, or not at all."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import units
from bench.cluster import slurm, torchrun
from bench.cluster.node import Node
from bench.errors import BenchError, explain_os_errors
from bench.jobs.arms import without_secrets


@dataclass(frozen=True)
class ClusterOptions:
    command: Sequence[str]
    """The module and arguments with which a launcher starts this same work on each host."""
    launcher: str | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    interface: str | None = None
    join_timeout: str = "5m"
    sbatch_args: Sequence[str] = ()

    def __post_init__(self) -> None:
        meets = self.node_rank is not None or self.master_addr
        if self.sbatch_args and not self.submits:
            raise BenchError("--sbatch-arg is for a batch job. Add --launcher slurm.")
        if (self.launcher == "local" and (meets or self.nnodes)) or (self.submits and meets):
            raise BenchError(
                f"--launcher {self.launcher} takes none of torchrun's options. Drop it or them."
            )

    @property
    def submits(self) -> bool:
        return self.launcher == "slurm"

    def node(self, folder: Path, dry_run: bool = False) -> Node:
        """Returns this process's place among the hosts. `folder` is where the results go.

        Where a launcher has to start bench first, this calls it, and exits with its exit code.
        """
        seconds = units.parse_duration(self.join_timeout)
        if self.launcher == "local":
            return Node()
        folder = folder.absolute()
        if found := torchrun.node(self.interface, seconds):
            return replace(found, folder=folder)
        leaves_it_to_slurm = slurm.in_allocation() and (self.nnodes or 0) > 1
        meets = self.launcher or self.master_addr or self.node_rank is not None
        if meets or (self.nnodes and not leaves_it_to_slurm):
            wanted = replace(self._wanted(seconds), folder=folder)
            return wanted if dry_run else sys.exit(torchrun.run(wanted, self.command))
        place = self.master_port, self.interface, seconds
        if found := slurm.node(*place) or (None if slurm.in_allocation() else torchrun.pod(*place)):
            return replace(found, folder=folder)
        return sys.exit(slurm.run(self.command, self.nnodes)) if slurm.can_launch() else Node()

    def submit(self, name: str, out: Path, dry_run: bool = False) -> tuple[str, int]:
        """Submits a batch job, or in a dry run only shows it. Returns a text and an exit code."""
        command = [word for word in self.command if word not in ("--dry-run", "--offline")]
        command = [*(map(without_secrets, command) if dry_run else command), "--offline"]
        arguments = [*([f"--nodes={self.nnodes}"] if self.nnodes else []), *self.sbatch_args]
        arguments = list(map(without_secrets, arguments)) if dry_run else arguments
        script = slurm.script(command, f"bench-{name}", out.absolute(), arguments)
        if dry_run:
            return script, 0
        with explain_os_errors(f"Cannot create {out}", "Choose another."):
            out.mkdir(parents=True, exist_ok=True)
        job, code = slurm.submit(script)
        return f"Submitted batch job {job}. Its output goes to {out / f'slurm-{job}.log'}\n", code

    def _wanted(self, seconds: float) -> Node:
        nodes = self.nnodes or 1
        if nodes > 1 and (self.node_rank is None or not self.master_addr):
            raise BenchError(
                "Several hosts need --node-rank (0 on the first) and --master-addr (its address)."
            )
        if (rank := self.node_rank or 0) >= nodes:
            raise BenchError(
                f"--node-rank {rank} counts from 0, and --nnodes is {nodes}. Lower it."
            )
        address, port = self.master_addr or "127.0.0.1", self.master_port or torchrun.DEFAULT_PORT
        return Node(rank, nodes, address, port, self.interface, seconds)
