"""Builds Horovod's wheel, and chooses its folder in the cache."""

import os
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from bench.cache import cache_dir
from bench.checksums import content_key
from bench.collect.machine import available_memory_bytes, physical_cores
from bench.install.cuda import cuda_environment
from bench.install.patches import PATCHES, apply_patches
from bench.install.source import SHA256, VERSION
from bench.install.steps import pip, run_step, scratch_folder
from bench.install.target import Target
from bench.install.toolchain import find_cmake

SETTINGS = {
    "HOROVOD_LOCAL_VERSION": "bench",
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_GENERATOR": "Unix Makefiles",
}
BYTES_PER_COMPILER = 2 * 2**30


def wheel_folder(target: Target, cuda_archs: Sequence[int]) -> Path:
    """Return the wheel's folder in the cache. A build for the CPU has no `cuda_archs`."""
    key = content_key(
        [SHA256, PATCHES, SETTINGS],
        [target.python_tag, target.libc, _processor_flags()],
        [target.torch_version, target.torch_cxx11_abi, target.cuda_version, sorted(cuda_archs)],
    )
    return cache_dir() / "horovod" / "wheels" / f"torch-{target.torch_version}-{key}"


def build_wheel(
    archive: Path, target: Target, toolkit: Path | None, cuda_archs: Sequence[int], folder: Path
) -> None:
    """Build with NCCL if there is a CUDA `toolkit`, and otherwise for the CPU."""
    with scratch_folder() as scratch:
        with tarfile.open(archive) as tar:
            # Filters arrived in Python 3.11.4; the archive's hash has been checked in any case.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(scratch)
        tree = scratch / f"horovod-{VERSION}"
        apply_patches(tree)
        env = {
            **SETTINGS,
            "HOROVOD_CMAKE": str(find_cmake(target)),
            "HOROVOD_BUILD_ARCH_FLAGS": _processor_flags(),
            "MAKEFLAGS": f"-j{_compiler_count()}",
        }
        if toolkit:
            env |= cuda_environment(target, toolkit, cuda_archs, scratch)
        # Variables left over from another build would change this one but not its cache key.
        strays = [name for name in os.environ if name.startswith(("HOROVOD_", "CCL_ROOT"))]
        unset = [f"--unset={name}" for name in strays if name not in env]
        options = ["--verbose", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        run_step(
            f"Building Horovod {VERSION} for torch {target.torch_version}",
            ["env", *unset, *pip(target.python, "wheel", *options, "--wheel-dir", folder, tree)],
            log_name=f"build-{wheel_folder(target, cuda_archs).name}.log",
            fix="docs/horovod.md names the versions of torch and the tools that are known to work.",
            env=env,
        )


def _processor_flags() -> str:
    """Return the CPU flags that Horovod would pick. The wheel crashes on a CPU without them."""
    words = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    return " ".join(f"-m{flag}" for flag in ("f16c", "avx", "fma") if flag in words)


def _compiler_count() -> int:
    # Horovod's own -j8 runs a small machine out of memory.
    room = available_memory_bytes() // BYTES_PER_COMPILER
    return max(1, min(sum(map(len, physical_cores())), room, 16))
