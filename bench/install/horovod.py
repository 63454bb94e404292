"""Runs `bench setup horovod`: checks the target, builds and installs a wheel, and verifies it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bench.cache import ensure
from bench.errors import BenchError, explain_os_errors
from bench.install.cuda import NoCudaBuildError, find_toolkit
from bench.install.source import VERSION, cached_source, fetch_source
from bench.install.steps import pip, run_step, say
from bench.install.target import (
    BUILD_REQUIREMENTS,
    RUN_REQUIREMENTS,
    Target,
    find_python,
    inspect_target,
)
from bench.install.toolchain import check_toolchain
from bench.install.verify import VerificationError, verify
from bench.install.wheel import build_wheel, wheel_folder
from bench.worker.horovod_build import NO_NCCL_WARNING


def set_up_horovod(
    python: str, *, offline: bool = False, force: bool = False, cuda_archs: Sequence[int] = ()
) -> dict[str, str]:
    """Make sure that `python` has a working Horovod, and return that Horovod's description."""
    target = inspect_target(find_python(python))
    if cuda_archs and not target.cuda_version:
        raise BenchError(
            f"--cuda-arch was given, but torch {target.torch_version} has no CUDA. "
            "Leave it out, or install a CUDA build of torch first."
        )
    description = None if force else _working_horovod(target)
    if description is None:
        _install(target, cuda_archs, offline=offline, force=force)
        say("Checking it with a two-rank all-reduce")
        try:
            description = verify(target.python)
        except VerificationError as error:
            raise BenchError(
                f"Horovod was installed, but its two-rank all-reduce failed:\n{error}\n"
                "If the wheel was built on another machine, rebuild it here with --force."
            ) from error
    if (target.gpu_archs or cuda_archs) and description["horovod_nccl"] == "none":
        say(f"Warning: {NO_NCCL_WARNING}")
    return description


def _working_horovod(target: Target) -> dict[str, str] | None:
    try:
        return verify(target.python)
    except VerificationError as error:
        say(str(error).splitlines()[-1])
        return None


def _choose_build(
    target: Target, asked_archs: Sequence[int], *, offline: bool, force: bool
) -> tuple[Sequence[int], Path | None]:
    """Choose the GPU architectures (none for a CPU build), and a toolkit if one is needed."""
    archs = asked_archs or target.default_cuda_archs()
    if not archs or (wheel_folder(target, archs).exists() and not force):
        return archs, None
    for_gpus = bool(asked_archs or target.gpu_archs)
    try:
        return archs, find_toolkit(target, use_wheels=for_gpus, offline=offline)
    except NoCudaBuildError as error:
        if asked_archs:
            raise BenchError(f"Cannot build Horovod for --cuda-arch: {error}") from error
        if for_gpus:
            say(f"Choosing a Horovod for the CPU, since one with NCCL cannot be built: {error}")
        else:
            say(
                "Choosing a Horovod for the CPU, since there is no GPU and no usable CUDA toolkit. "
                "To build for another machine's GPUs, name them with --cuda-arch."
            )
        return [], None


def _install(target: Target, asked_archs: Sequence[int], *, offline: bool, force: bool) -> None:
    cuda_archs, toolkit = _choose_build(target, asked_archs, offline=offline, force=force)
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
        ensure(folder, lambda partial: build_wheel(archive, target, toolkit, cuda_archs, partial))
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
    fix = "Set BENCH_CACHE to a writable folder."
    with explain_os_errors(f"Cannot replace {folder}", fix), suppress(FileNotFoundError):
        shutil.rmtree(folder)
