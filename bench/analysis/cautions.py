"""Finds what casts doubt on a measurement. The run, the verdict and the report all show it."""

import itertools
import re
from collections.abc import Mapping

from bench.analysis.notes import Note
from bench.analysis.resources import Resources, energy_over_power
from bench.store.read import Run

_THROTTLED_SHARE = 0.1
_ENERGY_DISAGREEMENT = 0.3
_ON = r"(?!(0|false|off|no|n)$).+"
_ONEDNN_ON = r"(?!(0|none|error|warn)$).+"

# Each variable has a pattern for the values that turn it on, and what it then does.
_SWITCHES = {
    "HOROVOD_TIMELINE": (r"(?!DYNAMIC$).+", "Horovod writes a trace of every tensor it reduces"),
    "HOROVOD_AUTOTUNE": (_ON, "Horovod tries out other settings while it trains"),
    "HOROVOD_LOG_LEVEL": ("trace|debug", "Horovod logs the details of its collectives"),
    "CUDA_LAUNCH_BLOCKING": (_ON, "the host waits for every CUDA kernel"),
    "CUDA_INJECTION64_PATH": (".+", "a profiler is loaded into every CUDA process"),
    "CUBLAS_LOGINFO_DBG": (_ON, "cuBLAS logs every call"),
    "CUDNN_LOGINFO_DBG": (_ON, "cuDNN logs every call"),
    "CUDNN_LOGLEVEL_DBG": ("3", "cuDNN logs every call"),
    "NCCL_DEBUG": ("trace", "NCCL logs every call"),
    "TORCH_DISTRIBUTED_DEBUG": ("detail", "torch compares the ranks before every collective"),
    "TORCH_NCCL_BLOCKING_WAIT": (_ON, "the host waits for every NCCL collective"),
    "TORCH_NCCL_NAN_CHECK": (_ON, "torch searches the input of every NCCL collective for NaN"),
    "TORCH_CUDA_SANITIZER": (_ON, "torch checks every CUDA kernel for data races"),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": (_ON, "torch asks the driver for every GPU allocation"),
    "MKL_VERBOSE": (_ON, "MKL logs every call"),
    "ONEDNN_VERBOSE": (_ONEDNN_ON, "oneDNN logs every call"),
    "DNNL_VERBOSE": (_ONEDNN_ON, "oneDNN logs every call"),
    "MALLOC_PERTURB_": (_ON, "the C library overwrites all memory that it allocates or frees"),
}


def cautions(run: Run, used: Resources) -> list[Note]:
    """Finds the cautions for any kind of run. It needs only stored data, so old runs work too."""
    record = run.record
    found = [Note.of("stored_text", text=text) for text in (*record.notes, *run.events.notes)]
    found += slowing_switches(record.controls.get("inherited_variables", {}) | record.env)
    if used.nvml_foreign_processes:
        found.append(Note.of("foreign_process"))
    if (used.nvml_throttled_share or 0) > _THROTTLED_SHARE:
        found.append(Note.of("throttled", counts_power_cap=used.counts_power_cap))
    if (ratio := energy_over_power(run.events)) and abs(ratio - 1) > _ENERGY_DISAGREEMENT:
        found.append(Note.of("energy_mismatch", ratio=ratio))
    is_command = record.origin and record.source == "measured"
    on_gpu_host = any(host.gpus for host in record.hosts)
    unseen = run.status == "completed" and not used.nvml_peak_process_memory_bytes
    if is_command and on_gpu_host and unseen:
        found.append(Note.of("gpu_unseen", sampled=len(run.events.gpus) > 0))
    return found


def slowing_switches(variables: Mapping[str, str]) -> list[Note]:
    """Warns of each variable that turns on profiling or debugging, which slows training."""
    return [
        Note.of("slowing_switch", name=name, value=variables[name], effect=effect)
        for name, (values, effect) in _SWITCHES.items()
        if re.fullmatch(values, variables.get(name, "").strip(), re.IGNORECASE)
    ]


def same_packages(packages_by_python: Mapping[str, Mapping[str, str]]) -> list[Note]:
    """Warns of each pair of interpreters whose packages have the same versions. Arms are given
    different interpreters to test an upgrade, and such a pair tests none."""
    pairs = itertools.combinations(sorted(packages_by_python.items()), 2)
    return [
        Note.of("same_packages", a=a, b=b, extra=sorted(first.keys() ^ second.keys()))
        for (a, first), (b, second) in pairs
        if all(first[name] == second[name] for name in first.keys() & second.keys())
    ]
