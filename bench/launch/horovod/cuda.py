"""What a build with NCCL needs beyond one for the CPU."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from bench.launch.horovod.steps import ask
from bench.launch.horovod.target import Target


def cuda_problems(target: Target) -> list[str]:
    assert target.cuda_version
    major = target.cuda_version.split(".")[0]
    fix = f"Install the CUDA {major} toolkit, or load its module, and set CUDA_HOME to it."
    problems = []
    nvcc = _toolkit() / "bin" / "nvcc"
    release = re.search(r"release ((\d+)\.\d+)", ask([str(nvcc), "--version"])[1])
    if release is None:
        problems.append(f"torch has CUDA {target.cuda_version}, but {nvcc} does not run. {fix}")
    elif release[2] != major:
        problems.append(f"torch has CUDA {target.cuda_version}, but {nvcc} is {release[1]}. {fix}")
    if _nccl_files(target) is None:
        problems.append(
            "NCCL was not found. Install torch from a wheel, which brings NCCL with it, or set "
            "HOROVOD_NCCL_HOME to a folder with include/nccl.h and lib/libnccl.so.2."
        )
    return problems


def cuda_environment(target: Target, archs: Sequence[int], scratch: Path) -> dict[str, str]:
    """The build's variables, once `cuda_problems` has found none."""
    files = _nccl_files(target)
    assert files is not None
    headers, library = files
    # NCCL's wheel lacks the `libnccl.so` link that the linker looks for.
    nccl = scratch / "nccl"
    (nccl / "lib").mkdir(parents=True)
    (nccl / "include").symlink_to(headers)
    (nccl / "lib" / "libnccl.so").symlink_to(library)
    toolkit = _toolkit()
    return {
        "PATH": f"{toolkit / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "CUDA_HOME": str(toolkit),
        "HOROVOD_CUDA_HOME": str(toolkit),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, archs)),
        # Shared, so that Horovod and DDP race with the very same NCCL.
        "HOROVOD_NCCL_LINK": "shared",
        "HOROVOD_NCCL_HOME": str(nccl),
    }


def _toolkit() -> Path:
    if chosen := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        return Path(chosen).absolute()
    if not (found := shutil.which("nvcc")):
        return Path("/usr/local/cuda")
    # Through any link: nvcc finds its headers from the path it was called by. What is on PATH
    # may also be a script that calls the real one, which says in a dry run where it is.
    nvcc = Path(found).resolve()
    here = re.search(r"_HERE_=(/.+)", ask([str(nvcc), "--dryrun", "-x", "cu", "-E", os.devnull])[1])
    return Path(here[1]).parent if here else nvcc.parent.parent


def _nccl_files(target: Target) -> tuple[Path, Path] | None:
    """The folder of NCCL's headers, and its library."""
    for name in filter(None, [target.nccl_home, os.environ.get("HOROVOD_NCCL_HOME")]):
        home = Path(name).absolute()
        libraries = sorted([*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")])
        if libraries and (home / "include" / "nccl.h").exists():
            return home / "include", libraries[0]
    return None
