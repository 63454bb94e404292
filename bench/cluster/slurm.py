"""Submit an experiment as a batch job, and start one bench per node of an allocation."""

import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import handover
from bench.cache import cache_dir
from bench.cluster import secret
from bench.cluster.node import Node
from bench.collect.limits import slurm_allocation
from bench.errors import BenchError
from bench.launch import interrupts, process

_PYTHON = [sys.executable, "-P", "-m"]
_WARNING_SECONDS = 120
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""salloc's shell and the batch script have step numbers from here on. Neither is bench's step."""
_OF_ONE_TASK = re.compile(
    r"SLURM_(GPUS(_PER_\w+)?|TRES_PER_TASK|NTASKS_PER_GPU|(GPU|TRES|CPU|MEM)_BIND\w*|PTY_PORT)"
)
"""What the job or an enclosing step asked for each task must not hold for bench's own step."""
_IN_A_SHELL = "SLURM_PTY_PORT"
"""`srun --pty` sets this variable. The other tasks of such a step are idle shells."""


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def can_launch() -> bool:
    """A container inherits the variables without the programs."""
    if in_allocation() and not shutil.which("srun") and _allocated_nodes() > 1:
        raise BenchError(
            f"This Slurm job has {_allocated_nodes()} nodes, but there is no srun here. Have srun "
            "start one container with bench on each node, or add --launcher local."
        )
    return in_allocation() and bool(shutil.which("srun"))


def node(port: int | None, interface: str | None, join_seconds: float) -> Node | None:
    """Returns None unless srun has started one bench on each of the job's nodes."""
    env = os.environ
    step = int(env.get("SLURM_STEP_ID", -1))
    if (
        not 0 <= step < _FIRST_SPECIAL_STEP
        or "SLURM_STEP_NUM_NODES" not in env
        or _IN_A_SHELL in env
    ):
        return None
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    if int(env["SLURM_STEP_NUM_TASKS"]) != nodes:
        raise BenchError("Start one bench per node, or leave srun out: bench calls it by itself.")
    if nodes == 1:
        alone = _allocated_nodes() == 1
        return Node() if alone else None
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    address = shutil.which("scontrol") and re.search(r"NodeAddr=(\S+)", _scontrol("node", first))
    port = port or 20000 + (10 * int(env["SLURM_JOB_ID"]) + step) % 10000
    rank = int(env["SLURM_NODEID"])
    return Node(rank, nodes, address[1] if address else first, port, interface, join_seconds)


def run(words: Sequence[str], wanted_nodes: int | None) -> int:
    nodes, given = wanted_nodes or _allocated_nodes(), slurm_allocation()
    if nodes > _allocated_nodes():
        raise BenchError(f"--nnodes is {nodes}, but this job has {_allocated_nodes()}. Lower it.")
    command = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    # That one task needs all of the node's CPUs and GPUs, whatever the job asked for each task.
    command += [
        "--cpu-bind=none",
        *([f"--cpus-per-task={given.cpus}"] if given and given.cpus else []),
    ]
    command += [f"--gpus-per-node={given.gpus}"] if given and given.gpus else []
    # The benches end each other, after the checkpoint or the last event.
    command += ["--overlap", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--input=none"]
    for name in [name for name in os.environ if _OF_ONE_TASK.fullmatch(name)]:
        del os.environ[name]
    if {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"} & os.environ.keys():
        os.environ.pop("SLURM_MEM_PER_NODE", None)  # srun refuses both, and the job has its limit
    shown, variables = handover.split(words)
    variables[secret.VARIABLE] = os.environ.get(secret.VARIABLE) or secrets.token_hex(32)
    child = process.start_launcher([*command, *_PYTHON, *shown], variables)
    pressed = False

    def relay(number: int, _: object) -> None:
        nonlocal pressed
        # srun passes this one on. For SIGTERM it would kill the step at once.
        child.send_signal(signal.SIGTERM if pressed and number == signal.SIGINT else signal.SIGUSR1)
        pressed |= number == signal.SIGINT

    for number in interrupts.heeded():
        signal.signal(number, relay)
    code = child.wait()
    return code if code in (0, 1, 2, 130) else 1


def script(words: Sequence[str], name: str, log_folder: Path, arguments: Sequence[str]) -> str:
    for argument in arguments:
        if not re.match(r"-(?![\w-]+=[^\s'\"]+ --)", argument) or not argument.isprintable():
            raise BenchError(
                f"--sbatch-arg {argument!r} must be one option on one line, as in "
                "--sbatch-arg=--partition=NAME."
            )
    if not str(log_folder).isprintable():
        raise BenchError(f"--out {str(log_folder)!r} has a line break or the like. Choose another.")
    directives = [
        f"--job-name={name}",
        f"--output={shlex.quote(str(log_folder).replace('%', '%%') + '/slurm-%j.log')}",
        f"--signal=USR1@{_WARNING_SECONDS}",
        "--no-requeue",  # it would start a new experiment
        *(re.sub(r"^(--[\w-]+=)(?!['\"])(.+)", _quoted, each) for each in arguments),
    ]
    lines = ["#!/bin/sh", *(f"#SBATCH {directive}" for directive in directives)]
    lines.append(f"cd {shlex.quote(str(Path.cwd()))} || exit 2")
    shown, variables = handover.split(words)
    for variable, value in {"BENCH_CACHE": str(cache_dir()), **variables}.items():
        lines.append(f"export {variable}={shlex.quote(value)}")
    return "\n".join([*lines, f"exec {shlex.join([*_PYTHON, *shown])}", ""])


def _quoted(option: re.Match[str]) -> str:
    return option[1] + shlex.quote(option[2])


def submit(text: str) -> tuple[str, int]:
    """Returns the job's number, and sbatch's exit code, which under --wait is the job's."""
    if not shutil.which("sbatch"):
        raise BenchError("sbatch is not on PATH. Submit from a Slurm login node.")
    done = subprocess.run(["sbatch"], input=text, capture_output=True, text=True)
    if not (job := re.search(r"^(?:Submitted batch job )?(\d+)", done.stdout, re.MULTILINE)):
        raise BenchError(f"Slurm took no job: {done.stderr.strip()}\nCheck each --sbatch-arg.")
    return job[1], done.returncode


def _allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)


def _scontrol(*what: str) -> str:
    try:
        return subprocess.check_output(["scontrol", "show", *what], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"Cannot ask Slurm for the job's first node: {error}") from None
