"""`--against REV`: what each side runs, and a real check of a branch."""

import json
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import bench as api
from bench.errors import BenchError
from bench.experiment.against import request_of
from bench.jobs.arms import script_arm
from bench.launch.program import Program
from bench.planning.request import RunOptions
from tests.commands import ROOT, bench, invoke
from tests.experiment.test_checkouts import commit, contents, git
from tests.scripts.variants import written

SUMMED = ("model(inputs), targets)", 'model(inputs), targets, reduction="sum")')
SLOWER = ("time.sleep(0.01)", "time.sleep(0.1)")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    (root := tmp_path / "repo").mkdir()
    git(root, "init", "-q", "-b", "main")
    monkeypatch.chdir(root)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return root


def printed(command, scratch):
    """What the revision prints and what the working tree does, under the observer's start-up."""
    options, found = RunOptions(stacks=[script_arm(command)], against="main"), []
    with request_of(options) as request:
        assert [arm.label for arm in request.arms] == ["main", "working-tree"]
        for arm in request.arms:
            program = Program.of(arm, arm.settings)
            env = os.environ | program.env | {"BENCH_OBSERVER": str(scratch)}
            env["PYTHONPATH"] = f"{ROOT}/bench/observer/startup"
            words, cwd = program.words, program.folder
            found.append(subprocess.check_output(words, cwd=cwd, env=env, text=True).split())
    return found


def test_a_script_in_a_subfolder_gets_its_data_and_its_own_revision_of_a_submodule(repo, tmp_path):
    (library := tmp_path / "library").mkdir()
    git(library, "init", "-q")
    commit(library, {"size.txt": "small"})
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library), "lib")
    reader = "import sys; print(*(open(name).read() for name in sys.argv[1:]))"
    commit(repo, {"jobs/train.py": reader, "rate.txt": "old", ".gitignore": "cache\n"})
    commit(repo / "lib", {"size.txt": "large"})
    for name in ("repo/cache/a", "repo/data/b", "repo/data/prepare.py", "repo/lib/c", "outside"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("data")
    (repo / "rate.txt").write_text("unsaved")
    before = contents(repo)
    os.chdir("jobs")
    files = f"../lib/size.txt {repo}/rate.txt ../cache/a ../data/b ../lib/c ../../outside"
    old, new = printed(f"{sys.executable} train.py {files}", tmp_path)
    assert (old, new) == (["small", "old", *["data"] * 4], ["large", "unsaved", *["data"] * 4])
    assert contents(repo) == before


def test_a_changed_file_is_never_read_from_the_checkout_for_the_revision(repo, tmp_path):
    reader = "import sys; print(open(sys.argv[1].replace('HOME', '/') + '/rate').read())"
    commit(repo, {"train.py": reader, "conf/rate": "old"})
    (repo / "conf/rate").write_text("new")
    assert printed(f"{sys.executable} train.py {repo}/conf", tmp_path) == [["old"], ["new"]]
    with pytest.raises(subprocess.CalledProcessError):
        printed(f"{sys.executable} train.py HOME{repo}/conf", tmp_path)
    assert "differs between the commits" in (tmp_path / "refusal").read_text()


def test_a_new_module_is_part_of_the_change_unless_it_is_the_script(repo, tmp_path):
    commit(repo, {"model.py": "NAME = 'old'"})
    (repo / "model.py").write_text("NAME = 'new'")
    (repo / "plugin.py").write_text("")
    (repo / "try.py").write_text("import glob, model; print(model.NAME, *glob.glob('plug*'))")
    assert printed(f"{sys.executable} try.py", tmp_path) == [["old"], ["new", "plugin.py"]]


def test_neither_side_runs_a_stale_installed_copy(repo, tmp_path):
    files = {"src/nets/__init__.py": "NAME = 'old'"}
    commit(repo, files | {"train.py": "import nets; print(nets.NAME)"})
    (repo / "src/nets/__init__.py").write_text("NAME = 'new'")
    venv.create(repo / ".venv", symlinks=True)
    (installed := next(repo.glob(".venv/lib/*/site-packages")) / "nets").mkdir()
    (installed / "__init__.py").write_text("NAME = 'stale'")
    assert printed(".venv/bin/python train.py", tmp_path) == [["old"], ["new"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--script=python a.py", "--against=v9"], "has no such commit"),
        (["--script=python a.py", "--script=python b.py", "--against=main"], "exactly one"),
        (["--stack=ddp", "--against=main"], "exactly one --script"),
        (["--script=python b.py", "--against=main~1"], "main~1 has no b.py"),
    ],
)
def test_a_bad_request_is_refused_before_any_launch(repo, words, message):
    commit(repo, {"a.py": ""})
    commit(repo, {"b.py": ""})
    words = [word.replace("python", sys.executable) for word in words]
    assert message in " ".join(invoke("check", *words, code=2).output.split())


def test_one_command_alone_is_no_comparison():
    with pytest.raises(BenchError, match="Give a second command"):
        api.assert_same_work("python a.py")


@pytest.mark.slow
def test_an_uncommitted_change_of_the_work_fails_a_test_with_its_cause(repo):
    written(repo, "tiny", "train")
    commit(repo, {})
    written(repo, "tiny", "train", [SUMMED])
    command = shlex.join([sys.executable, "train.py"])
    with pytest.raises(AssertionError, match=r"working-tree do different work.\nloss_scale: "):
        api.assert_same_work(command, against="main", settings={"max_steps": 6})


@pytest.mark.slow
def test_the_comment_has_the_work_the_speed_the_reason_and_both_commits(repo):
    written(repo, "tiny", "train")
    old = commit(repo, {})
    written(repo, "tiny", "train", [SLOWER])
    new = commit(repo, {})
    words = ["--script", shlex.join([sys.executable, "train.py"]), "--against", "main~1"]
    bench("run", *words, "--set=max_steps=12", "--repeat=2", "--markdown=comment.md", cwd=repo)
    comment = Path("comment.md").read_text()
    for part in ("identical", "times as long", "time.sleep(0.1)", old[:10], new[:10]):
        assert part in comment
    (file,) = repo.glob("results/*/2-*-r1/run.json")
    revision = {"commit": new, "has_uncommitted_changes": False}
    assert json.loads(file.read_text())["revision"] == revision
    assert "bench resume" not in comment
    assert "which is gone" in bench("resume", "results", "--add-repeats=1", code=2).stderr
