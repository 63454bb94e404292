"""Reads what a container or Slurm allows this process, which may be far less than the host has."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Allocation:
    """What a Slurm job has on each of its nodes, or on the smallest if they differ."""

    cpus: int
    gpus: int
    gpus_differ: bool


def cpu_quota() -> float | None:
    """Returns the CPUs' worth of time that the tightest cgroup around this process allows."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split() or [
            read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def throttled_periods() -> tuple[int, int]:
    """Counts the quota's periods so far: those in which it stopped processes, and all."""
    counts = [(0, 0)]
    for folder in _cgroups("cpu"):
        found = dict(re.findall(r"(nr_\w+) (\d+)", read(folder / "cpu.stat")))
        counts.append((int(found.get("nr_throttled", 0)), int(found.get("nr_periods", 0))))
    return max(counts)


def memory_limit_bytes() -> int | None:
    names = ("memory.max", "memory.limit_in_bytes")
    texts = (read(folder / name) for folder in _cgroups("memory") for name in names)
    limits = [int(text) for text in texts if text.isdigit() and int(text) < 2**60]
    # Slurm may enforce its limit by polling, with no cgroup. 0 means all of the node's memory.
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return min(filter(None, [*limits, 2**20 * (per_cpu * cpus or per_node)]), default=None)


def slurm_allocation() -> Allocation | None:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    cpus = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    gpus = [int(text)] if (text := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdigit() else []
    if shutil.which("scontrol"):  # inside a step, the variable counts only that step's GPUs
        with suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "--details", "show", "job", job]
            details = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
            nodes = re.findall(r"CPU_IDs=.* GRES=(\S*)", details)
            counts = (re.findall(r"\bgpu(?::[^:(,]+)?(?::|\(CNT:)(\d+)(?![\w:])", n) for n in nodes)
            gpus = [sum(map(int, each)) for each in counts] or gpus
    return Allocation(min(map(int, cpus), default=0), min(gpus, default=0), len(set(gpus)) > 1)


def read(path: Path | str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> list[Path]:
    """Lists this process's cgroup and those above it, under version 2 and under version 1."""
    folders = []
    for line in read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [_CGROUPS / controllers / each for each in (own, *own.parents)]
    return folders
