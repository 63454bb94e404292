"""`bench setup horovod`, from the first check to the proof."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from bench.cache import ensure
from bench.errors import BenchError
from bench.launch.horovod.proof import ProofError, prove
from bench.launch.horovod.source import VERSION, cached_source, fetch_source
from bench.launch.horovod.steps import pip, run_step, say
from bench.launch.horovod.target import (
    BUILD_REQUIREMENTS,
    RUN_REQUIREMENTS,
    Target,
    find_python,
    inspect_target,
)
from bench.launch.horovod.toolchain import check_toolchain
from bench.launch.horovod.wheel import build_wheel, wheel_folder


def set_up_horovod(
    python: str, *, offline: bool = False, force: bool = False, cuda_archs: Sequence[int] = ()
) -> dict[str, str]:
    """Leave `python` with a Horovod that has passed the proof, and return its description."""
    target = inspect_target(find_python(python))
    if cuda_archs and not target.cuda_version:
        raise BenchError(
            f"--cuda-arch was given, but torch {target.torch_version} has no CUDA. "
            "Leave it out, or install a CUDA build of torch first."
        )
    if not force and (description := _working_horovod(target)):
        return description

    _install(target, cuda_archs or target.default_cuda_archs(), offline=offline, force=force)
    say("Checking it with a two-rank all-reduce")
    try:
        return prove(target.python)
    except ProofError as error:
        raise BenchError(
            f"Horovod was installed, but its two-rank all-reduce failed:\n{error}\n"
            "If the wheel was built on another machine, rebuild it here with --force."
        ) from error


def _working_horovod(target: Target) -> dict[str, str] | None:
    try:
        description = prove(target.python)
    except ProofError as error:
        say(str(error).splitlines()[-1])
        return None
    if target.cuda_version and description["horovod_nccl"] == "none":
        say(
            "Warning: this Horovod has no NCCL, so GPU gradients would travel through the CPU, "
            "which is an unfair race. Replace it with `bench setup horovod --force`."
        )
    return description


def _install(target: Target, cuda_archs: Sequence[int], *, offline: bool, force: bool) -> None:
    folder = wheel_folder(target, cuda_archs)
    must_build = force or not folder.exists()
    packages = target.missing(RUN_REQUIREMENTS + (BUILD_REQUIREMENTS if must_build else ()))
    if target.missing(["pip"]):
        raise BenchError(f"{target.python} has no pip. Run `{target.python} -m ensurepip`.")
    if offline:
        _refuse_downloads(target, packages, needs_source=must_build and not cached_source())
    if must_build:
        check_toolchain(target)
    if packages:
        run_step(
            f"Installing {', '.join(packages)}",
            pip(target.python, "install", *packages),
            log_name="requirements.log",
            fix="Check that pip reaches its index and can write to the environment.",
        )
    if must_build:
        archive = fetch_source()
        if force:
            _discard(folder)
        ensure(folder, lambda partial: build_wheel(archive, target, cuda_archs, partial))
    wheel = next(folder.glob("horovod-*.whl"), None)
    if wheel is None:
        raise BenchError(f"{folder} holds no wheel. Rebuild it with --force.")
    run_step(
        f"Installing {wheel.name}",
        pip(target.python, "install", "--no-index", "--no-deps", "--force-reinstall", wheel),
        log_name="install.log",
        fix="Check that you can write to the environment. --force rebuilds a damaged wheel.",
    )


def _refuse_downloads(target: Target, packages: Sequence[str], *, needs_source: bool) -> None:
    missing = []
    if needs_source:
        missing.append(f"Horovod {VERSION}'s source: run `bench fetch` and copy the cache here.")
    if packages:
        missing.append(f"Python packages: `{target.python} -m pip install {' '.join(packages)}`.")
    if missing:
        lines = "\n".join(f"- {line}" for line in missing)
        raise BenchError(f"--offline forbids downloads, and these are missing:\n{lines}")


def _discard(folder: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    except OSError as error:
        raise BenchError(
            f"Cannot replace {folder}: {error.strerror}. Set BENCH_CACHE to a writable folder."
        ) from error
