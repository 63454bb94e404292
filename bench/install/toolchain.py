"""Checks the build tools first, so that a missing one is reported within seconds, with its fix."""

import os
import re
import shlex
import shutil
from pathlib import Path

from bench.errors import BenchError
from bench.install.steps import run_quietly, scratch_folder
from bench.install.target import Target


def check_toolchain(target: Target) -> None:
    problems = [problem for problem in (_compiler_problem(), _cmake_problem(target)) if problem]
    if not shutil.which("make"):
        problems.append("make is not on PATH. Install it: `apt install make`, `dnf install make`.")
    if not Path(target.include_dir, "Python.h").exists():
        problems.append(
            f"Python.h is not in {target.include_dir}. Install this Python's headers: "
            "`apt install python3-dev`, `dnf install python3-devel`."
        )
    if problems:
        raise BenchError("Cannot build Horovod:\n" + "\n".join(f"- {line}" for line in problems))


def find_cmake(target: Target) -> str | None:
    """Look beside the interpreter first, since its environment may not be activated."""
    return shutil.which("cmake", path=Path(target.python).parent) or shutil.which("cmake")


def cxx_compiler() -> str:
    return os.environ.get("CXX") or "c++"


def _compiler_problem() -> str | None:
    compiler = cxx_compiler()
    with scratch_folder() as folder:
        program = folder / "check.cc"
        program.write_text("#include <concepts>\nint main() { return !std::integral<int>; }\n")
        arguments = ["-std=c++20", str(program), "-o", str(folder / "check")]
        compiled, output = run_quietly([*shlex.split(compiler), *arguments])
    if compiled:
        return None
    reason = output.splitlines()[0] if output else "it printed nothing"
    return (
        f"{compiler} cannot compile C++20 ({reason}). Install GCC 10 or later "
        "(`apt install g++`, `dnf install gcc-c++`), or name one in CC and CXX."
    )


def _cmake_problem(target: Target) -> str | None:
    # Left to itself, Horovod's setup.py would download a CMake of its own, even offline.
    fix = f"Install 3.13 or later: `{target.python} -m pip install cmake`, `apt install cmake`."
    cmake = find_cmake(target)
    if cmake is None:
        return f"CMake is not on PATH. {fix}"
    version = re.search(r"version (\d+)\.(\d+)", run_quietly([cmake, "--version"])[1])
    if version is None:
        return f"{cmake} does not run. {fix}"
    if (int(version[1]), int(version[2])) < (3, 13):
        return f"{cmake} is CMake {version[0]}. {fix}"
    return None
