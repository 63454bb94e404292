"""Installing bench, and using it away from its checkout and away from the network."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.commands import BENCH, FORKING, ROOT, SHORT, bench, show, stacks

# Brings `lo` up without needing iproute2, checks that it is alone, and runs the command.
ONLY_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
assert not open("/proc/net/route").readlines()[1:]
os.execv(sys.argv[1], sys.argv[1:])
"""


def make(*arguments, cwd=ROOT):
    command = ["make", "--file", ROOT / "Makefile", *arguments]
    env = os.environ | {"MAKEFLAGS": ""}  # not those of the make that runs the tests
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def test_only_ci_installs_system_packages():
    assert "pytest" in (commands := make("--dry-run", "test").stdout)
    assert "apt-get" not in commands
    assert (ROOT / ".ci/run").read_text().endswith("make system-packages\nmake test\n")


@pytest.mark.parametrize(("minor", "covered"), [(10, False), (11, True), (14, True), (15, False)])
def test_make_refuses_a_python_that_the_pins_do_not_cover(tmp_path, minor, covered):
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport sys\nsys.version_info = (3, {minor}, 0)\n"
        "exec(sys.argv[2]) if sys.argv[1] == '-c' else sys.exit('It went on to the venv.')\n"
    )
    python.chmod(0o755)
    printed = make("setup", f"PYTHON={python}", cwd=tmp_path).stderr
    assert ("It went on to the venv." in printed) == covered
    assert (f"is Python 3.{minor}, and requirements/pinned.txt covers only" in printed) != covered


def test_the_declared_ranges_hold_the_pins_and_no_version_that_is_known_to_fail():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    lines = (ROOT / "requirements/pinned.txt").read_text().lower().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert [name for name in ranges if pins[name] not in ranges[name]] == []
    assert "2.5.1" not in ranges["torch"]
    assert "1.21.0" not in ranges["huggingface_hub"]


@pytest.mark.parametrize(
    ("torch_version", "limit", "refused"),
    [
        ("2.5.1+cu124", ">=2.6", True),
        ("2.6.0a0+nv24.12", ">=2.6", True),
        ("2.5.1", "<3,>=2.6", True),
        ("2.10.0+cpu", ">=2.6", False),
        ("2.5.1", "", False),
    ],
)
def test_a_torch_that_transformers_switches_off_is_refused(
    monkeypatch, torch_version, limit, refused
):
    from bench.worker import survey

    extras = ['torchaudio>=9; extra == "torch"', f'torch{limit}; extra == "torch"']
    monkeypatch.setattr(metadata, "requires", lambda name: [*extras, 'torch>=9; extra == "dev"'])
    monkeypatch.setattr(survey.torch, "__version__", torch_version)
    if refused:
        with pytest.raises(ImportError, match=r"needs torch 2\.6 or later.*older transformers"):
            survey.survey({})
    else:
        assert survey.survey({})["versions"]["torch"] == torch_version


class FailingHub(http.server.BaseHTTPRequestHandler):
    """A model hub that goes down for good once it has sent the first of a model's two shards."""

    FILES = ("config.json", "model-1.safetensors", "model-2.safetensors")
    COMMIT = "a" * 40

    def do_GET(self):
        path = self.path.split("?")[0]
        status, body = 200, {}
        if path.endswith(self.FILES[2]):
            self.server.first_shard_sent.wait(10)
        if path.endswith(self.FILES[2]) or self.server.first_shard_sent.is_set():
            status = 410 if "/resolve/" not in path else 409  # none that the client retries
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.FILES]
            body = {"id": "owner/model", "sha": self.COMMIT, "siblings": siblings}
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha1(path.encode()).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)
            if path.endswith(self.FILES[1]):
                self.server.first_shard_sent.set()

    do_HEAD = do_GET


def test_an_outage_between_two_shards_leaves_no_model(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FailingHub) as hub:
        hub.first_shard_sent = threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"BENCH_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hub")}
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        code = "import bench.download as d, bench.planning.models as m; d.RETRY_SECONDS = [0]"
        fetch = f"{code}; m.fetch('owner/model')"
        done = bench(fetch, program=[sys.executable, "-c"], env=env, code=1)
        hub.shutdown()
    assert hub.first_shard_sent.is_set()
    assert "Cannot download the model owner/model" in done.stderr
    assert not (tmp_path / "cache/models/owner--model").exists()


@pytest.mark.slow
def test_an_offline_run_lists_all_that_is_missing(tmp_path):
    arguments = ["--job", "squad2-roberta-large", "--stack", "ddp", "--offline"]
    done = bench(
        "run", *arguments, cwd=tmp_path, env={"BENCH_CACHE": str(tmp_path / "cache")}, code=2
    )
    for item in ("FacebookAI/roberta-large", "train-v2.0.json", "dev-v2.0.json", "bench fetch"):
        assert item in done.stderr


@pytest.mark.slow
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
        env={"BENCH_CACHE": str(cache), "PYTHONPATH": FORKING},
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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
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
    if source == "git":  # new interpreters are slow, and the wheel shows that they start rightly
        installed["env"] = {"PYTHONPATH": FORKING}
    done = bench("run", *SHORT, *stacks("horovod", "ddp"), "--repeat", 1, **installed)
    assert "against ddp: identical" in done.stdout
    bench("report", "results/", **installed)
    assert (
        len(json.loads((work / "reports/summary.json").read_text()))
        == len(show(work / "results"))
        == 2
    )
    (work / "train.py").write_text((ROOT / "examples/scripts/resumable.py").read_text())
    words = ["check", f"--script={sys.executable} train.py", "--set=max_steps=6", "--json"]
    (checked,) = json.loads(bench(*words, **installed | {"env": None}).stdout)["comparisons"]
    assert (checked["parity"], checked["compared_steps"]) == ("identical", 6)
    where = bench(
        "import bench, bench_runners; print(bench.__file__, bench_runners.__file__)",
        program=[venv / "bin/python", "-c"],
        cwd=tmp_path,
    )
    assert where.stdout.count(str(packages)) == 2
