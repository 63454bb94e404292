"""Holds the functions that run in the target interpreter, which may lack bench's dependencies.

Each writes its result to the JSON file `answer`, since libraries print freely to standard output.
"""

from __future__ import annotations

import importlib.metadata
import json
import platform
import sys
import sysconfig
from pathlib import Path

from bench.worker.horovod_build import describe_horovod


def describe_target(answer: str, packages: list[str]) -> None:
    import torch

    gpus = range(torch.cuda.device_count())
    facts = {
        "python_tag": sysconfig.get_config_var("SOABI"),
        "libc": "".join(platform.libc_ver()),
        "include_dir": sysconfig.get_path("include"),
        "torch_version": str(torch.__version__),
        "torch_cxx11_abi": torch.compiled_with_cxx11_abi(),
        "cuda_version": torch.version.cuda,
        "gpu_archs": ["{}{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus],
        # get_arch_list() would be empty on a machine without a GPU, such as a login node.
        "torch_archs": torch._C._cuda_getArchFlags() if torch.version.cuda else "",
        "nccl_home": _nccl_wheel(),
        "packages": [name for name in packages if any(importlib.metadata.distributions(name=name))],
    }
    Path(answer).write_text(json.dumps(facts))


def all_reduce(answer: str, rank: int, size: int, meeting_dir: str, timeout_seconds: int) -> None:
    try:
        description = describe_horovod()
    except ImportError as error:
        sys.exit(str(error))

    import horovod.torch as hvd
    import torch

    from bench.worker.place import Place, host_horovod

    host_horovod(Place(rank, size, rank, torch.device("cpu"), Path(meeting_dir), timeout_seconds))
    hvd.init()
    if hvd.size() != size:
        sys.exit(f"Horovod sees {hvd.size()} rank(s) where {size} were started.")
    total = hvd.allreduce(torch.tensor([rank + 1.0]), op=hvd.Sum).item()
    expected = size * (size + 1) / 2
    if total != expected:
        sys.exit(f"The all-reduce gave {total} instead of {expected}.")
    hvd.shutdown()
    Path(answer).write_text(json.dumps(description))


def _nccl_wheel() -> str | None:
    homes = (Path(folder, "nvidia", "nccl") for folder in sys.path)
    return next((str(home) for home in homes if (home / "include" / "nccl.h").exists()), None)
