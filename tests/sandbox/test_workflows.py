"""Whole workflows on scripts that destroy files and upload. `make thorough` runs every case."""

import itertools
import json
import os
import shlex
import subprocess
import sys
import sysconfig

import pytest

from tests.commands import BENCH, bench
from tests.publishing.stand_in import LIGHTNING, TRAINER, StandIn
from tests.sandbox import vandal
from tests.sandbox.homes import VANDAL, Home
from tests.sandbox.identities import running_as
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
CASES = [("run", "vandal", "container-user"), ("check", "trainer", "user")]
if os.environ.get("BENCH_TEST_THOROUGH"):
    CASES = itertools.product(
        ["check", "run", "tune", "bisect"],
        ["vandal", "trainer", "lightning"],
        ["root", "user", "container-user"],
    )


def commit_each(repo, versions):
    """Each version maps file names to their text."""
    git = ["git", "-C", repo, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.check_call([*git, "init", "-q"])
    for files in versions:
        for name, text in files.items():
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / name).write_text(text)
        subprocess.check_call([*git, "add", *files])
        subprocess.check_call([*git, "commit", "-q", "-m", "A version"])
    return ["--good", f"HEAD~{len(versions) - 1}", "--bad", "HEAD"]


def words_for(workflow, command, home):
    if workflow == "check":
        return ["--script", command]
    if workflow == "run":
        return ["--script", command, "--set=max_steps=12", "--repeat=2"]
    if workflow == "tune":
        varied = ["--script", f"env UNUSED={{n}} {command}", "--vary=n=1,2"]
        return [*varied, "--set=max_steps=12", "--budget=30m"]
    ends = commit_each(home.project, [{"train.sh": f"STEPS={n} {command}"} for n in (40, 30)])
    return [*ends, "--script", "sh train.sh", "--setup", 'ln -s "$BENCH_REPO/out" .']


@pytest.mark.parametrize(("workflow", "script", "identity"), list(CASES))
def test_no_byte_is_changed_and_nothing_is_sent(workflow, script, identity, tmp_path):
    home = Home(tmp_path)
    vandal.furnish(home.project, home.elsewhere)
    for name in ("checkpoint-1/model.safetensors", "checkpoint-2/model.safetensors", "last.ckpt"):
        (file := home.project / "out" / name).parent.mkdir(exist_ok=True)
        file.write_text("last week's")
    commands = {"trainer": TRAINER, "lightning": LIGHTNING}
    command = commands.get(script, shlex.join([*VANDAL, str(home.project), "trains"]))
    words = [BENCH, workflow, *words_for(workflow, command, home)]
    before = home.snapshot()
    with StandIn() as server:
        done = subprocess.run(
            [*running_as(identity, tmp_path), *words],
            cwd=home.project,
            env=os.environ | server.variables | home.env,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert home.snapshot() == before
    assert server.changes == []
    said = "".join(line for line in done.stderr.splitlines() if line.startswith("Held back"))
    assert "its changes to" in said
    if workflow == "run" and script == "vandal":  # it opens hundreds of files in one step
        assert ("opens many files" in done.stdout) == (identity == "container-user")
    assert script == "vandal" or "the Hugging Face Hub" in said


PROJECT = """
[build-system]
requires = []
build-backend = "setuptools.build_meta"
[project]
name = "toy"
version = "1"
scripts = {train-toy = "toy:main"}
[tool.setuptools]
package-dir = {"" = "python"}
"""


@pytest.mark.thorough
def test_bisects_setup_installs_for_each_commit_and_not_into_the_environment(tmp_path):
    home = Home(tmp_path)
    venv = home.elsewhere.with_name("venv")
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", venv])
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    written(tmp_path, "tiny", "tiny")
    code = (tmp_path / "tiny.py").read_text() + "\nmain = int\n"
    first = {"pyproject.toml": PROJECT, "python/toy/__init__.py": code}
    second = {"python/toy/__init__.py": code.replace("1e-2", "1e-1")}
    ends = commit_each(home.project, [first, second])
    setup = "python -m pip install --no-build-isolation --no-index -e ."
    env = {"PATH": f"{venv}/bin:{os.environ['PATH']}"}
    before = home.snapshot()
    words = "--script=train-toy", "--setup", setup, "--json"
    found = json.loads(bench("bisect", *ends, *words, cwd=home.project, env=env).stdout)
    assert [cause["kind"] for cause in found["causes"]] == ["learning_rate"]
    assert home.snapshot() == before


def test_a_full_temporary_folder_is_not_blamed_on_the_script(tmp_path):
    if os.geteuid():
        pytest.skip("only root can mount a small folder")
    (small := tmp_path / "small").mkdir()
    mounted = 'mount -t tmpfs -o size=8m none "$TMPDIR" && exec "$@"'
    program = ["unshare", "--mount", "sh", "-c", mounted, "sh", BENCH]
    words = "check", "--script", "dd if=/dev/zero of=checkpoint bs=1M count=9"
    done = bench(*words, program=program, cwd=tmp_path, env={"TMPDIR": str(small)}, code=1)
    assert f"The temporary folder {small} is full" in done.stderr
    assert "crashed" not in done.stderr
