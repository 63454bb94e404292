"""bench away from its checkout, and away from the network."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.commands import BENCH, ROOT, SHORT, bench, show, stacks

pytestmark = pytest.mark.slow

# Brings `lo` up without needing iproute2, checks that it is alone, and runs the command.
ONLY_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
assert not open("/proc/net/route").readlines()[1:]
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_an_offline_run_lists_all_that_is_missing(tmp_path):
    arguments = ["--job", "squad2-roberta-large", "--stack", "ddp", "--offline"]
    done = bench(
        "run", *arguments, cwd=tmp_path, env={"BENCH_CACHE": str(tmp_path / "cache")}, code=2
    )
    for item in ("FacebookAI/roberta-large", "train-v2.0.json", "dev-v2.0.json", "bench fetch"):
        assert item in done.stderr


def test_a_fetched_cache_can_be_moved_to_a_machine_with_only_loopback(tmp_path):
    unshare = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    bench("fetch", "--job", "smoke", env={"BENCH_CACHE": str(tmp_path / "login")})
    cache = (tmp_path / "login").rename(tmp_path / "compute")
    assert list(cache.glob("horovod/horovod-0.28.1.tar.gz"))
    done = bench(
        "run", *SHORT, *stacks("horovod", "ddp"), "--repeat", 1, "--offline",
        program=[*unshare, sys.executable, "-c", ONLY_LOOPBACK, BENCH],
        env={"BENCH_CACHE": str(cache)},
        cwd=tmp_path,
    )  # fmt: skip
    assert "against ddp: identical" in done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for folder in ("bench", "runners"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_bench_works_from_a_folder_with_look_alike_packages(
    tmp_path, repository, source
):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        bench(
            "--no-isolation",
            "--outdir",
            tmp_path,
            repository,
            program=[sys.executable, "-m", "build"],
        )
        (target,) = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # Borrow the dependencies. A path line does not activate the checkout's editable install.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    bench("--ignore-installed", target, program=pip, cwd=tmp_path)

    work = tmp_path / "work"
    for name in ("runners", "bench", "horovod"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    installed = {"program": [venv / "bin/bench"], "cwd": work}
    done = bench("run", *SHORT, *stacks("horovod", "ddp"), "--repeat", 1, **installed)
    assert "against ddp: identical" in done.stdout
    bench("report", "results/", **installed)
    assert (
        len(json.loads((work / "reports/summary.json").read_text()))
        == len(show(work / "results"))
        == 2
    )
    where = bench(
        "import bench, bench_runners; print(bench.__file__, bench_runners.__file__)",
        program=[venv / "bin/python", "-c"],
        cwd=tmp_path,
    )
    assert where.stdout.count(str(packages)) == 2
