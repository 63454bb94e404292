"""Lists every change that bench makes to Horovod's source. Changes of behaviour come last."""

from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError


class Patch(NamedTuple):
    path: str
    old: str
    new: str
    occurrences: int = 1


PATCHES = (
    # torch's headers need C++17, and C++20 from 2.14. Gloo must follow, or the link fails on
    # `kDefaultTimeout`. Nothing needs a run path: torch has loaded every library by the time the
    # extension is imported, and without one the wheel suits any environment with the same torch.
    Patch(
        "CMakeLists.txt",
        "set(CMAKE_CXX_STANDARD 14)",
        "set(CMAKE_CXX_STANDARD 20)\nset(CMAKE_SKIP_RPATH ON)",
    ),
    Patch("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    Patch("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++20"),
    # CMake 4 refuses projects that ask for less than 3.5.
    Patch("third_party/gloo/CMakeLists.txt", "VERSION 2.8.12", "VERSION 3.5"),
    # From GCC 13 the standard headers no longer bring these in by accident.
    Patch(
        "CMakeLists.txt",
        "-pthread -fPIC -Wall",
        "-include cstdint -include stdexcept -include string -pthread -fPIC -Wall",
    ),
    # Newer GCCs check templates that are never used, and this one assigns to a const member.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
    ),
    # Release keeps -O3 and drops the debug information, which slows the build and bloats the wheel.
    Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # Python 3.12 has no distutils.
    Patch(
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Use CUDA only when bench names a toolkit. Horovod would take up any that it finds, and a
    # build for the CPU would then fail on the very toolkit that bench found unusable.
    Patch("CMakeLists.txt", "check_language(CUDA)\nif(NOT CMAKE_CUDA_COMPILER)", "if(FALSE)"),
    Patch(
        "cmake/Modules/FindPytorch.cmake",
        "(CUDA_HOME is not None)",
        "bool('$ENV{HOROVOD_GPU_OPERATIONS}')",
    ),
    # A build without CUDA reduces a GPU tensor through a copy on the CPU, but it does not wait
    # for that copy, and it aborts on selecting the device for the copy back, which torch does
    # by itself. A build with NCCL runs neither piece of code.
    Patch("horovod/torch/mpi_ops_v2.cc", "/*non_blocking=*/true", "/*non_blocking=*/false", 8),
    Patch(
        "horovod/torch/cuda_util.cc",
        'throw std::logic_error("Internal error. Requested device context manager "\n'
        '                           "with GPU device but not compiled with CUDA.");',
        "restore_device_ = CPU_DEVICE_ID;",
    ),
    # Every driver has libcuda.so.1. The name without a number is a link for developers.
    Patch("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
    # InitializeForProcessSet never copies the interface, so it ignores HOROVOD_GLOO_IFACE and
    # listens on whatever the host name resolves to, or fails if that is nothing.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "  assert(global_context.IsEnabled());\n",
        "  assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;\n",
    ),
)


def apply_patches(tree: Path) -> None:
    for patch in PATCHES:
        file = tree / patch.path
        text = file.read_text(encoding="utf-8") if file.exists() else ""
        if (count := text.count(patch.old)) != patch.occurrences:
            raise BenchError(
                f"Cannot adapt Horovod: {patch.path} holds {patch.old!r} {count} times, "
                f"not {patch.occurrences}. This is a bug in bench: please report it."
            )
        file.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
