"""Tests `bench setup horovod`. Nothing here compiles Horovod: slow tests use the installed one."""

import importlib.metadata
import importlib.util
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from bench.cache import cache_dir
from bench.cli import main
from bench.errors import BenchError
from bench.install import cuda, horovod, patches, source, steps, wheel
from bench.install.cuda import NoCudaBuildError, cuda_environment, find_toolkit
from bench.install.target import (
    BUILD_REQUIREMENTS,
    RUN_REQUIREMENTS,
    Target,
    inspect_target,
)
from bench.install.toolchain import check_toolchain
from bench.install.verify import VerificationError, verify
from bench.launch import process
from bench.planning.survey import Survey
from tests.commands import invoke

REAL_CACHE = cache_dir()
REAL_ARCHIVE = REAL_CACHE / "horovod" / "horovod-0.28.1.tar.gz"
CPU = Target(
    python="/nowhere/bin/python",
    python_tag="cpython-311-x86_64-linux-gnu",
    libc="glibc2.36",
    include_dir="/nowhere/include",
    torch_version="2.13.0+cpu",
    torch_cxx11_abi=True,
    cuda_version=None,
    gpu_archs=[],
    torch_archs="",
    nccl_home=None,
    packages=["pip", *RUN_REQUIREMENTS, *BUILD_REQUIREMENTS],
)
CUDA = replace(CPU, cuda_version="13.0", torch_archs="sm_80 sm_90 sm_90a sm_120 compute_121")

needs_horovod = pytest.mark.skipif(
    importlib.util.find_spec("horovod") is None, reason="run `bench setup horovod` first"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    for name in ("CXX", "CUDA_HOME", "HOROVOD_CUDA_HOME", "HOROVOD_NCCL_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, script):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def set_up(*arguments):
    return CliRunner().invoke(main, ["setup", "horovod", *map(str, arguments)])


def python_prints(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_the_command_is_loaded_lazily_and_never_imports_torch():
    loaded = "import sys, {}; print({!r} in sys.modules)"
    assert python_prints(loaded.format("bench.cli", "bench.install.horovod")) == "False"
    assert python_prints(loaded.format("bench.install.horovod", "torch")) == "False"


def test_a_damaged_archive_is_refused_before_each_use(cache):
    assert source.cached_source() is None
    archive = write(cache / "horovod" / "horovod-0.28.1.tar.gz", "truncated")
    for use in (source.cached_source, source.fetch_source):
        with pytest.raises(BenchError, match="SHA-256") as refusal:
            use()
        assert str(archive) in str(refusal.value)


@pytest.mark.slow
def test_a_download_with_the_wrong_hash_never_runs(tmp_path, monkeypatch):
    index, marker = tmp_path / "index", tmp_path / "ran"
    index.mkdir()
    with tarfile.open(index / "horovod-0.28.1.tar.gz", "w:gz") as tar:
        code = f"open({str(marker)!r}, 'w').close()".encode()
        member = tarfile.TarInfo("horovod-0.28.1/setup.py")
        member.size = len(code)
        tar.addfile(member, io.BytesIO(code))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    with pytest.raises(BenchError, match="DO NOT MATCH THE HASHES"):
        source.fetch_source()
    assert not marker.exists()
    assert source.cached_source() is None


@pytest.mark.skipif(not REAL_ARCHIVE.exists(), reason="Horovod's source is not in the cache")
def test_the_patches_fit_the_real_source_and_only_once(tmp_path):
    with tarfile.open(REAL_ARCHIVE) as tar:
        for path in {patch.path for patch in patches.PATCHES}:
            write(tmp_path / path, tar.extractfile(f"horovod-0.28.1/{path}").read().decode())
    patches.apply_patches(tmp_path)
    mended = (tmp_path / "horovod/common/gloo/gloo_context.cc").read_text()
    body = mended.split("::InitializeForProcessSet")[1]
    assert body.index("gloo_iface_ = global_context.gloo_iface_") < body.index("CreateDevice")
    # Without CUDA, Horovod neither waits for a GPU tensor's copy nor survives the copy back.
    assert "non_blocking=*/true" not in (tmp_path / "horovod/torch/mpi_ops_v2.cc").read_text()
    assert "not compiled with CUDA" not in (tmp_path / "horovod/torch/cuda_util.cc").read_text()
    with pytest.raises(BenchError, match=r"CMakeLists\.txt holds .* 0 times"):
        patches.apply_patches(tmp_path)


def test_every_missing_tool_is_named_at_once_with_its_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchError) as refusal:
        check_toolchain(CPU)
    for fix in ("apt install g++", "pip install cmake", "apt install make", "python3-dev"):
        assert fix in str(refusal.value)


def test_old_tools_are_refused_and_newer_ones_accepted(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    target = replace(CPU, include_dir=str(write(tmp_path / "Python.h").parent))
    program(tmp_path / "make", "exit 0")
    program(tmp_path / "c++", "echo 'unrecognized option -std=c++20'; exit 1")
    program(tmp_path / "cmake", "echo cmake version 3.9.6")
    with pytest.raises(BenchError, match=r"(?s)unrecognized option.*CMake version 3\.9"):
        check_toolchain(target)

    monkeypatch.setenv("CXX", str(program(tmp_path / "g++-14", "exit 0")))
    program(tmp_path / "venv" / "cmake", "echo cmake version 4.0.1")
    check_toolchain(replace(target, python=str(tmp_path / "venv" / "python")))


@pytest.mark.parametrize(
    "change",
    [
        {"python_tag": "cpython-312-x86_64-linux-gnu"},
        {"python_tag": "cpython-311-aarch64-linux-gnu"},
        {"libc": "glibc2.28"},
        {"torch_version": "2.14.0+cpu"},
        {"torch_cxx11_abi": False},
        {"cuda_version": "13.0"},
    ],
)
def test_another_environment_gets_another_wheel(change):
    assert wheel.wheel_folder(replace(CPU, **change), []) != wheel.wheel_folder(CPU, [])


def test_the_wheel_is_keyed_by_archs_and_patches_but_not_by_paths(cache, monkeypatch):
    name = wheel.wheel_folder(CUDA, [80, 90]).name
    monkeypatch.setenv("BENCH_CACHE", str(cache / "moved"))
    moved = replace(CUDA, python="/moved/python", include_dir="/moved", nccl_home="/moved")
    assert wheel.wheel_folder(moved, [90, 80]).name == name
    assert wheel.wheel_folder(CUDA, [80]).name != name
    monkeypatch.setattr(wheel, "PATCHES", patches.PATCHES[:-1])
    assert wheel.wheel_folder(CUDA, [80, 90]).name != name


def test_archs_are_the_gpus_present_or_else_torchs():
    assert replace(CUDA, gpu_archs=["90", "86", "90"]).default_cuda_archs() == [86, 90]
    assert CUDA.default_cuda_archs() == [80, 90, 120]
    assert CPU.default_cuda_archs() == []


def nvcc(toolkit, release, compiles="exit 0"):
    version = f"echo Cuda compilation tools, release {release}, V{release}"
    return program(toolkit / "bin/nvcc", f'[ "$1" = --version ] && {version} && exit\n{compiles}')


@pytest.fixture
def login_node(tmp_path, monkeypatch):
    """Describe PyPI's torch, with its NCCL, on a machine with no GPU and no CUDA toolkit."""
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    write(tmp_path / "nccl/include/nccl.h", "header")
    write(tmp_path / "nccl/lib/libnccl.so.2", "library")
    return replace(CUDA, nccl_home=str(tmp_path / "nccl"))


def test_the_toolkit_is_found_behind_a_wrapper_script(tmp_path, monkeypatch, login_node):
    program(tmp_path / "bin/nvcc", f"echo '#$ _HERE_={tmp_path}/cuda-13/bin' >&2")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME")
    with pytest.raises(NoCudaBuildError, match=f"{tmp_path}/cuda-13/bin/nvcc does not run"):
        find_toolkit(login_node, use_wheels=False, offline=True)


def test_a_cuda_build_links_torchs_own_nccl(tmp_path, login_node):
    def refusal(target):
        with pytest.raises(NoCudaBuildError) as error:
            find_toolkit(target, use_wheels=False, offline=True)
        return str(error.value)

    assert "HOROVOD_NCCL_HOME" in refusal(CUDA)
    nvcc(tmp_path / "cuda", "12.4")
    assert "is 12.4. Install the CUDA 13 toolkit" in refusal(login_node)
    nvcc(tmp_path / "cuda", "13.1", compiles="echo '#error unsupported GNU version'; exit 1")
    assert "unsupported GNU version). Name a compiler that CUDA 13.1" in refusal(login_node)

    compiler = nvcc(tmp_path / "cuda", "13.1")
    toolkit = find_toolkit(login_node, use_wheels=False, offline=True)
    env = cuda_environment(login_node, toolkit, [80, 90], tmp_path / "scratch")
    assert shutil.which("nvcc", path=env["PATH"]) == str(compiler)
    assert env["HOROVOD_BUILD_CUDA_CC_LIST"] == "80,90"
    assert Path(env["HOROVOD_NCCL_HOME"], "lib/libnccl.so").read_text() == "library"
    assert Path(env["HOROVOD_NCCL_HOME"], "include/nccl.h").read_text() == "header"


@pytest.fixture
def set_up_on(tmp_path, monkeypatch, login_node):
    """Run the command for a made-up machine. pip's steps are recorded in place of being run."""
    include_dir = str(write(tmp_path / "Python.h").parent)

    def set_up_on(*arguments, index_has_nvcc=True, **machine):
        seen = {"downloads": [], "build": None}

        def download(title, command, **_):
            seen["downloads"].append(command[-1])
            if not index_has_nvcc:
                raise BenchError("No matching distribution.")
            toolkit = Path(command[-2], "nvidia/cu13")
            nvcc(toolkit, "13.0")
            write(toolkit / "lib/libcudart.so.13", "runtime")

        def build(title, command, *, env, **_):
            seen["build"] = env
            write(Path(command[command.index("--wheel-dir") + 1], "horovod-0.28.1.whl"))

        def verify(python):
            if not seen.get("installed"):
                raise VerificationError("Horovod is not installed.")
            nccl = "2.30.7" if "HOROVOD_GPU_OPERATIONS" in (seen["build"] or {}) else "none"
            return {"horovod": "0.28.1", "horovod_controller": "gloo", "horovod_nccl": nccl}

        target = replace(login_node, include_dir=include_dir, **machine)
        tarfile.open(tmp_path / "empty.tar", "w").close()
        monkeypatch.setattr(horovod, "inspect_target", lambda python: target)
        monkeypatch.setattr(horovod, "verify", verify)
        monkeypatch.setattr(horovod, "run_step", lambda *_, **__: seen.update(installed=True))
        for name in ("cached_source", "fetch_source"):
            monkeypatch.setattr(horovod, name, lambda: tmp_path / "empty.tar")
        monkeypatch.setattr(cuda, "run_step", download, raising=False)
        monkeypatch.setattr(wheel, "run_step", build)
        monkeypatch.setattr(wheel, "apply_patches", lambda tree: None)
        return set_up(*arguments), seen

    for tool, script in {"c++": "", "make": "", "cmake": "echo cmake version 4.0.1"}.items():
        program(tmp_path / "bin" / tool, script)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return set_up_on


def test_with_no_gpu_and_no_nvcc_the_build_is_for_the_cpu(set_up_on):
    result, seen = set_up_on()
    assert result.exit_code == 0, result.stderr
    assert "NCCL: none" in result.stdout
    assert "there is no GPU" in result.stderr
    assert "unfair" not in result.stderr
    assert seen["downloads"] == []


def test_a_login_nodes_toolkit_still_gives_a_cuda_build(tmp_path, set_up_on):
    nvcc(tmp_path / "cuda", "13.0")
    _, seen = set_up_on()
    assert seen["build"]["HOROVOD_CUDA_HOME"] == str(tmp_path / "cuda")
    assert seen["build"]["HOROVOD_BUILD_CUDA_CC_LIST"] == "80,90,120"
    assert seen["downloads"] == []


@pytest.mark.parametrize(("arguments", "gpus"), [([], ["90"]), (["--cuda-arch", "90"], [])])
def test_a_build_for_gpus_gets_nvcc_from_nvidias_wheels_once(cache, set_up_on, arguments, gpus):
    result, seen = set_up_on(*arguments, gpu_archs=gpus)
    assert result.exit_code == 0, result.stderr
    assert "unfair" not in result.stderr
    assert seen["downloads"] == ["cuda-toolkit[nvcc,cudart,cccl]==13.0.*"]
    assert seen["build"]["HOROVOD_BUILD_CUDA_CC_LIST"] == "90"
    toolkit = Path(seen["build"]["HOROVOD_CUDA_HOME"])
    assert toolkit.is_relative_to(cache)
    assert (toolkit / "lib64/libcudart.so").read_text() == "runtime"

    _, again = set_up_on(*arguments, "--offline", "--force", gpu_archs=gpus)
    assert (again["downloads"], again["build"]["HOROVOD_CUDA_HOME"]) == ([], str(toolkit))
    shutil.rmtree(toolkit)
    result, cached = set_up_on(*arguments, "--offline", gpu_archs=gpus)
    assert (result.exit_code, cached["build"]) == (0, None)


@pytest.mark.parametrize(
    ("arguments", "machine", "downloads", "cause"),
    [
        (["--offline"], {}, 0, "Without --offline, bench would download"),
        ([], {"cuda_version": "12.8"}, 0, "Install the CUDA 12 toolkit"),
        ([], {"index_has_nvcc": False}, 1, "No matching distribution"),
        ([], {"nccl_home": None}, 0, "NCCL was not found"),
    ],
)
def test_a_gpu_without_nvcc_gets_a_cpu_build_and_a_warning_unless_cuda_was_asked_for(
    set_up_on, arguments, machine, downloads, cause
):
    result, seen = set_up_on(*arguments, gpu_archs=["90"], **machine)
    assert result.exit_code == 0, result.stderr
    assert "NCCL: none" in result.stdout
    assert cause in result.stderr
    assert "unfair race" in result.stderr
    assert len(seen["downloads"]) == downloads

    result, seen = set_up_on(*arguments, "--cuda-arch", "90", **machine)
    assert (result.exit_code, seen["build"]) == (2, None)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("has_gpu", "nccl", "unfair"),
    [(True, "none", True), (True, "2.30.7", False), (False, "none", False)],
)
def test_doctor_calls_horovod_without_nccl_unfair_on_a_gpu(monkeypatch, has_gpu, nccl, unfair):
    gpus = [{"name": "NVIDIA T4", "memory_bytes": 2**34, "bf16": False}] * has_gpu
    stacks = {"horovod": {"versions": {"horovod_nccl": nccl}}}
    survey = Survey.model_validate({"versions": {}, "packages": {}, "gpus": gpus, "stacks": stacks})
    monkeypatch.setattr(Survey, "of", lambda *_: survey)
    assert ("unfair race" in invoke("doctor").stdout) == unfair


def test_a_failed_step_shows_progress_the_first_error_and_its_log(cache, monkeypatch, capsys):
    monkeypatch.setattr(steps, "PLAIN_LINE_SECONDS", 0.1)
    script = "printf '[ %s%%] Building\\n' 42; sleep 1.2; printf 'a.cc:1:2: %s: no\\n' error"
    with pytest.raises(BenchError) as failure:
        command = ["sh", "-c", f"{script}; seq 100; exit 1"]
        steps.run_step("Building", command, log_name="build.log", fix="Mend it.")
    log = cache / "horovod" / "logs" / "build.log"
    assert str(failure.value).startswith("Building failed:\na.cc:1:2: error: no\n")
    assert str(failure.value).endswith(f"{log}. Mend it.")
    assert log.read_text().endswith("100\n")
    printed = capsys.readouterr()
    assert "Building: 42%" in printed.err
    assert printed.out == ""


def test_offline_lists_all_that_is_missing(monkeypatch):
    bare = replace(CPU, packages=["pip", "cffi", "packaging", "psutil", "setuptools"])
    monkeypatch.setattr(horovod, "inspect_target", lambda python: bare)
    result = set_up("--offline", "--force")
    assert result.exit_code == 2
    assert "bench fetch" in result.stderr
    assert "pip install cloudpickle pyyaml wheel" in result.stderr


def test_bad_options_are_refused_with_the_fix(tmp_path, monkeypatch):
    no_torch = program(tmp_path / "python", "echo \"No module named 'torch'\"; exit 1")
    refusals = {
        "is not a program": set_up("--python", tmp_path / "absent"),
        "install torch there first": set_up("--python", no_torch),
        "like 80,90": set_up("--cuda-arch", "8.0"),
    }
    monkeypatch.setattr(horovod, "inspect_target", lambda python: CPU)
    refusals["has no CUDA"] = set_up("--cuda-arch", "80")
    for fix, result in refusals.items():
        assert result.exit_code == 2
        assert fix in result.stderr


def fake_horovod(folder, monkeypatch, torch_module):
    """Put a `horovod` ahead of any real one, for the processes that the test starts."""
    write(folder / "horovod" / "__init__.py", "__version__ = '0.0'")
    write(folder / "horovod" / "torch.py", torch_module)
    write(folder / "horovod-0.0+mine.dist-info" / "METADATA", "Name: horovod\nVersion: 0.0+mine\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize(("code", "nccl"), [(0, "none"), (2804, "2.8.4"), (22707, "2.27.7")])
def test_the_description_needs_no_init(tmp_path, monkeypatch, code, nccl):
    built = f"init = None\ngloo_built = lambda: True\nnccl_built = lambda: {code}"
    fake_horovod(tmp_path, monkeypatch, built)
    printed = python_prints("import bench.worker.horovod_build as b; print(b.describe_horovod())")
    expected = {"horovod": "0.0+mine", "horovod_controller": "gloo", "horovod_nccl": nccl}
    assert printed == str(expected)


@pytest.mark.parametrize(
    ("torch_module", "sentence"),
    [
        ("print('Warning! MPI libs are missing')", "built without its torch extension"),
        ("raise RuntimeError('undefined\\nsymbol')", "cannot be loaded: undefined symbol"),
        ("init = None\ngloo_built = lambda: False", "without the Gloo controller"),
    ],
)
def test_an_unusable_horovod_is_explained(tmp_path, monkeypatch, torch_module, sentence):
    fake_horovod(tmp_path, monkeypatch, torch_module)
    with pytest.raises(VerificationError, match=sentence) as failure:
        verify(sys.executable)
    assert "Traceback" not in str(failure.value)


@pytest.mark.slow
@needs_horovod
@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        ("hvd.size = lambda: 1", r"sees 1 rank\(s\) where 2"),
        ("hvd.allreduce = lambda tensor, op: tensor", r"gave [12]\.0 instead of 3\.0"),
    ],
)
def test_verification_catches_ranks_that_work_alone(tmp_path, monkeypatch, fault, sentence):
    write(tmp_path / "sitecustomize.py", f"import horovod.torch as hvd\n{fault}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(VerificationError, match=sentence):
        verify(sys.executable)


def test_verification_gives_up_on_ranks_that_hang(tmp_path):
    with pytest.raises(VerificationError, match="did not finish in 1 s"):
        verify(str(program(tmp_path / "python", "sleep 60")), timeout_seconds=1)


@pytest.mark.slow
@needs_horovod
def test_a_working_horovod_is_used_as_it_is(cache):
    result = set_up("--offline")
    assert result.exit_code == 0, result.stderr
    version = importlib.metadata.version("horovod")
    assert result.stdout.startswith(f"Horovod {version} works (controller: gloo, NCCL: ")
    assert not cache.exists()


@pytest.mark.slow
def test_a_moved_cache_installs_offline_where_there_is_no_bench(tmp_path, cache):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    site = next((tmp_path / "venv").glob("lib/python*/site-packages"))
    # Links stand in for an installation of torch and the rest, which would take minutes.
    left_out = ("horovod", "bench", "training_stack", "__", "click", "filelock", "rich", "pydantic")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(left_out):
            (site / package.name).symlink_to(package)
    target = inspect_target(str(python))
    folder = wheel.wheel_folder(target, target.default_cuda_archs())
    built = REAL_CACHE / folder.relative_to(cache)
    if not built.exists():
        pytest.skip("no wheel for this torch is in the cache")
    shutil.copytree(built, folder)

    result = set_up("--offline", "--python", python)
    assert result.exit_code == 0, result.stderr
    assert result.stdout.startswith("Horovod 0.28.1+bench works")
    assert "Building" not in result.stderr
    assert (site / "horovod" / "torch").is_dir()


@pytest.mark.slow
@needs_horovod
def test_ranks_keep_to_their_interface_whatever_the_host_name():
    if not importlib.metadata.version("horovod").endswith("+bench"):
        pytest.skip("only bench's build of Horovod has the mend")
    isolated = ["unshare", "--net", "--uts"]
    if not shutil.which("ip") or not steps.run_quietly([*isolated, "true"])[0]:
        pytest.skip("making a network namespace needs root, `unshare` and `ip`")
    # No interface has this address, so a Horovod that follows the host name cannot listen.
    script = 'ip link set lo up && hostname 192.0.2.1 && exec "$@"'
    proof = process.Call(sys.executable, "bench.install.verify:verify", [sys.executable]).command()
    passed, output = steps.run_quietly([*isolated, "sh", "-c", script, "sh", *proof])
    assert passed, output
