"""Describe this host."""

import os
import platform
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from bench.collect.nvml import Nvml
from bench.store.schema import Gpu, Host


def describe_host(gpus: Sequence[Gpu]) -> Host:
    driver = None
    if gpus and (nvml := Nvml.open()):
        driver = nvml.driver_version()
        nvml.close()
    return Host(
        name=socket.gethostname(),
        system=platform.platform(),
        cpu=_cpu_name(),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=min(psutil.virtual_memory().total, _container_limit()),
        gpus=list(gpus),
        gpu_driver=driver,
    )


def available_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, _container_limit())


def physical_cores() -> list[list[int]]:
    """Lists the logical cores that bench may use, grouped by their physical core."""
    groups: dict[str, list[int]] = {}
    for core in sorted(os.sched_getaffinity(0)):
        siblings = _read(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        groups.setdefault(siblings or str(core), []).append(core)
    return list(groups.values())


def allows_batch_scheduling() -> bool:
    """Some sandboxes forbid SCHED_BATCH. It is tried on a short-lived thread, to change nothing."""
    with ThreadPoolExecutor(1) as thread:
        attempt = thread.submit(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0))
        return not attempt.exception()


def _cpu_name() -> str:
    text = _read("/proc/cpuinfo")
    name, family, model = (
        match[1] if (match := re.search(rf"^{field}\s*: (.+)$", text, re.MULTILINE)) else None
        for field in ("model name", "cpu family", "model")
    )
    # Virtual machines give one name to several generations of processor.
    return (name or platform.machine()) + (f" (family {family}, model {model})" if family else "")


def _container_limit() -> int:
    paths = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min((int(limit) for limit in map(_read, paths) if limit.isdigit()), default=2**63)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
