"""Describe this host."""

import math
import os
import platform
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.collect import limits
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
        cpu_quota=limits.cpu_quota(),
        memory_limit_bytes=limits.memory_limit_bytes(),
        gpus=list(gpus),
        gpu_driver=driver,
    )


def available_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, limits.memory_limit_bytes() or 2**63)


def physical_cores() -> list[list[int]]:
    """Lists the logical cores that bench may use, grouped by their physical core. Under a CPU quota
    it lists only as many as the quota can keep busy."""
    groups: dict[str, list[int]] = {}
    for core in sorted(os.sched_getaffinity(0)):
        siblings = limits.read(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        groups.setdefault(siblings or str(core), []).append(core)
    return list(groups.values())[: max(1, math.floor(limits.cpu_quota() or len(groups)))]


def other_benches() -> list[int]:
    """Finds the other bench processes that have launched something on any of this one's cores."""
    own, found = psutil.Process(), []
    family = {own.pid, *(each.pid for each in own.parents())}
    for each in psutil.process_iter(["cmdline", "ppid", "cpu_affinity"]):
        is_reaper = (each.info["cmdline"] or [""])[-1].endswith("bench/worker/reaper.py")
        shares = os.sched_getaffinity(0).intersection(each.info["cpu_affinity"] or ())
        found += (
            [each.info["ppid"]] if is_reaper and shares and each.info["ppid"] not in family else []
        )
    return found


def allows_batch_scheduling() -> bool:
    """Some sandboxes forbid SCHED_BATCH. It is tried on a short-lived thread, to change nothing."""
    with ThreadPoolExecutor(1) as thread:
        attempt = thread.submit(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0))
        return not attempt.exception()


def _cpu_name() -> str:
    text = limits.read("/proc/cpuinfo")
    name, family, model = (
        match[1] if (match := re.search(rf"^{field}\s*: (.+)$", text, re.MULTILINE)) else None
        for field in ("model name", "cpu family", "model")
    )
    # Virtual machines give one name to several generations of processor.
    return (name or platform.machine()) + (f" (family {family}, model {model})" if family else "")


def _container_limit() -> int:
    """Only the container's own limit is part of a machine's name, which stored results have."""
    paths = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min((int(limit) for limit in map(limits.read, paths) if limit.isdigit()), default=2**63)
