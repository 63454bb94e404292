"""Inspects the interpreter that Horovod is built for, without importing its torch here."""

import json
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError
from bench.install.steps import run_quietly, scratch_folder
from bench.launch import process

RUN_REQUIREMENTS = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml")
BUILD_REQUIREMENTS = ("setuptools", "wheel")


@dataclass(frozen=True)
class Target:
    python: str
    python_tag: str
    """The extension ABI with its processor, such as `cpython-311-x86_64-linux-gnu`."""
    libc: str
    include_dir: str
    torch_version: str
    torch_cxx11_abi: bool
    cuda_version: str | None
    gpu_archs: Sequence[str]
    torch_archs: str
    """The architectures as torch lists them, such as `sm_80 sm_90a compute_90`."""
    nccl_home: str | None
    """The folder of the NCCL wheel that torch depends on."""
    packages: Sequence[str]
    """The installed packages among pip and the requirements above."""

    def missing(self, packages: Iterable[str]) -> list[str]:
        return [name for name in packages if name not in self.packages]

    def default_cuda_archs(self) -> list[int]:
        archs = self.gpu_archs or re.findall(r"sm_(\d+)", self.torch_archs)
        return sorted({int(arch) for arch in archs})


def find_python(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise BenchError(
            f"{name} is not a program. Give --python an interpreter, such as .venv/bin/python."
        )
    # The link is not resolved, because it would lead out of a virtual environment.
    return str(Path(found).absolute())


def inspect_target(python: str) -> Target:
    with scratch_folder() as folder:
        answer = folder / "target.json"
        arguments = [str(answer), ["pip", *RUN_REQUIREMENTS, *BUILD_REQUIREMENTS]]
        function = "bench.install.in_target:describe_target"
        _, output = run_quietly(process.Call(python, function, arguments).command())
        if not answer.exists():
            reason = output.splitlines()[-1] if output else "it printed nothing"
            raise BenchError(
                f"Cannot import torch with {python} ({reason}). Horovod is built against torch: "
                "install torch there first, in Python 3.10 or later."
            )
        return Target(python, **json.loads(answer.read_text()))
