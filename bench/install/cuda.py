"""Finds the CUDA toolkit and NCCL, which a build of Horovod for GPUs needs."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.cache import cache_dir, ensure
from bench.errors import BenchError
from bench.install.steps import pip, run_quietly, run_step, scratch_folder
from bench.install.target import Target
from bench.install.toolchain import cxx_compiler

FIRST_CUDA_WITH_NVCC_WHEEL = 13
"""CUDA 12 has a wheel named after nvcc too, but the only program in it is ptxas."""


class NoCudaBuildError(BenchError):
    """Horovod cannot be built with NCCL here. The message gives the cause and the fix."""


def find_toolkit(target: Target, *, use_wheels: bool, offline: bool) -> Path:
    """Find a CUDA toolkit that can build Horovod with NCCL for this torch.

    The machine's own toolkit is preferred. With `use_wheels`, NVIDIA's wheels are the fallback.
    """
    assert target.cuda_version
    if _nccl_files(target) is None:
        raise NoCudaBuildError(
            "NCCL was not found. Install torch from a wheel, which brings NCCL with it, or set "
            "HOROVOD_NCCL_HOME to a folder with include/nccl.h and lib/libnccl.so.2."
        )
    major = int(target.cuda_version.split(".")[0])
    toolkit = _system_toolkit()
    problem = _toolkit_problem(toolkit, major)
    if problem and use_wheels and major >= FIRST_CUDA_WITH_NVCC_WHEEL:
        try:
            toolkit = _wheel_toolkit(target.cuda_version, offline=offline)
            problem = _toolkit_problem(toolkit, major)
        except BenchError as error:
            problem = f"{problem}\n{error}"
    if problem:
        raise NoCudaBuildError(f"torch has CUDA {target.cuda_version}, but {problem}")
    return toolkit


def cuda_environment(
    target: Target, toolkit: Path, archs: Sequence[int], scratch: Path
) -> dict[str, str]:
    """Return the environment variables for a build with a toolkit from `find_toolkit`."""
    files = _nccl_files(target)
    assert files is not None
    headers, library = files
    # NCCL's wheel lacks the `libnccl.so` link that the linker looks for.
    nccl = scratch / "nccl"
    (nccl / "lib").mkdir(parents=True)
    (nccl / "include").symlink_to(headers)
    (nccl / "lib" / "libnccl.so").symlink_to(library)
    return {
        "PATH": f"{toolkit / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "CUDA_HOME": str(toolkit),
        "HOROVOD_CUDA_HOME": str(toolkit),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, archs)),
        # NCCL is linked dynamically, so that Horovod and DDP are timed with the same library.
        "HOROVOD_NCCL_LINK": "shared",
        "HOROVOD_NCCL_HOME": str(nccl),
    }


def _toolkit_problem(toolkit: Path, major: int) -> str | None:
    fix = f"Install the CUDA {major} toolkit, or load its module, and set CUDA_HOME to it."
    nvcc = toolkit / "bin" / "nvcc"
    release = re.search(r"release ((\d+)\.\d+)", run_quietly([str(nvcc), "--version"])[1])
    if release is None:
        return f"{nvcc} does not run. {fix}"
    if int(release[2]) != major:
        return f"{nvcc} is {release[1]}. {fix}"
    # Each nvcc refuses the compilers that are newer than itself.
    compiler = shlex.split(cxx_compiler())[0]
    with scratch_folder() as folder:
        empty_program = ["-x", "cu", "-c", os.devnull, "-o", str(folder / "empty.o")]
        compiled, output = run_quietly([str(nvcc), "--compiler-bindir", compiler, *empty_program])
    if compiled:
        return None
    reason = next((line for line in output.splitlines() if "error" in line), output)
    return (
        f"{nvcc} cannot compile with {compiler} ({reason.strip()}). "
        f"Name a compiler that CUDA {release[1]} supports in CC and CXX."
    )


def _wheel_toolkit(cuda_version: str, *, offline: bool) -> Path:
    """Unpack NVIDIA's compiler wheels in the cache, leaving torch's own CUDA wheels untouched."""
    folder = cache_dir() / "horovod" / f"cuda-{cuda_version}-{platform.machine()}"
    major = cuda_version.split(".")[0]
    inside = Path("nvidia", f"cu{major}")

    def download(partial: Path) -> None:
        wheels = f"cuda-toolkit[nvcc,cudart,cccl]=={cuda_version}.*"
        run_step(
            f"Downloading NVIDIA's compiler for CUDA {cuda_version}",
            pip(sys.executable, "install", "--only-binary", ":all:", "--target", partial, wheels),
            log_name="nvcc.log",
            fix="Check that pip reaches its index.",
        )
        # A wheel cannot hold links, and nvcc and CMake look for these two.
        (partial / inside / "lib64").symlink_to("lib")
        (partial / inside / "lib" / "libcudart.so").symlink_to(f"libcudart.so.{major}")

    if offline and not folder.exists():
        raise BenchError("Without --offline, bench would download NVIDIA's compiler instead.")
    return ensure(folder, download) / inside


def _system_toolkit() -> Path:
    if chosen := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        return Path(chosen).absolute()
    if not (found := shutil.which("nvcc")):
        return Path("/usr/local/cuda")
    # Resolve links, because nvcc finds its headers from the path it was called by. The nvcc on PATH
    # may also be a wrapper script, so a dry run is asked where the real one is.
    nvcc = Path(found).resolve()
    here = re.search(
        r"_HERE_=(/.+)", run_quietly([str(nvcc), "--dryrun", "-x", "cu", "-E", os.devnull])[1]
    )
    return Path(here[1]).parent if here else nvcc.parent.parent


def _nccl_files(target: Target) -> tuple[Path, Path] | None:
    """Find the folder of NCCL's headers, and its library."""
    for name in filter(None, [target.nccl_home, os.environ.get("HOROVOD_NCCL_HOME")]):
        home = Path(name).absolute()
        libraries = sorted([*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")])
        if libraries and (home / "include" / "nccl.h").exists():
            return home / "include", libraries[0]
    return None
