"""Environment variables that turn on profiling or debugging, and so slow training down."""

import re
from collections.abc import Mapping

from bench.analysis.notes import Note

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


def slowing_switches(variables: Mapping[str, str]) -> list[Note]:
    """A warning for each of `variables` that is set to a value which slows training."""
    return [
        Note.of("slowing_switch", name=name, value=variables[name], effect=effect)
        for name, (values, effect) in _SWITCHES.items()
        if re.fullmatch(values, variables.get(name, "").strip(), re.IGNORECASE)
    ]
