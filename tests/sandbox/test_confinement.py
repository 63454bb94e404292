"""The sandbox by itself, under each identity, on programs that need no torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.errors import BenchError
from bench.launch import caches
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.protection import Protection
from tests.commands import BENCH, alive, wait_for
from tests.sandbox import confined, random_changes, vandal
from tests.sandbox.homes import VANDAL, Home
from tests.sandbox.identities import METHODS, running_as

every_identity = pytest.mark.parametrize("identity", METHODS)
each_method = pytest.mark.parametrize("identity", ["user", "container-user"])


def launched(identity, home, *words, writable=()):
    """Returns the two launches, after checking that both went well by the expected method."""
    command = [sys.executable, confined.__file__, json.dumps(writable), *words]
    command = [*running_as(identity, home.root), *command]
    env = os.environ | home.env
    done = subprocess.run(command, cwd=home.project, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert answer["method"] == METHODS[identity]
    for launch in answer["launches"]:
        assert launch["code"] == 0, launch["output"]
    assert not list((home.root / "tmp").glob("*bench*"))
    return answer["launches"]


@every_identity
def test_every_way_of_writing_works_and_changes_nothing(identity, tmp_path):
    home = Home(tmp_path)
    vandal.furnish(home.project, home.elsewhere)
    before = home.snapshot()
    first, _ = launched(identity, home, *VANDAL, ".")
    assert home.snapshot() == before
    assert not Path("/dev/shm/torch_vandal").exists()
    assert "out" in first["places"]
    assert str(vandal.folder_of("writes_through_a_link", home.elsewhere)) in first["places"]


@pytest.mark.parametrize("function", vandal.WAYS[:-1], ids=lambda function: function.__name__)
def test_each_way_would_change_something(function, tmp_path, monkeypatch):
    monkeypatch.setattr(vandal, "WAYS", [function])
    monkeypatch.setattr(vandal, "TORCH_WAYS", [])
    monkeypatch.chdir((home := Home(tmp_path)).project)
    vandal.furnish(home.project, home.elsewhere)
    before = home.snapshot()
    vandal.vandalise([function], home.project)
    assert home.snapshot() != before


@pytest.mark.parametrize("identity", ["root", "user", "container-user"])
def test_random_changes_come_out_as_they_would_unconfined(identity, tmp_path):
    home, program = Home(tmp_path), [sys.executable, random_changes.__file__]
    for number in range(int(os.environ.get("BENCH_TEST_FOLDERS", 40))):
        (home.project / str(number)).mkdir()
    subprocess.check_output([*program, home.project, "before"])
    shutil.copytree(home.project, tmp_path / "plain", symlinks=True)
    expected = subprocess.check_output([*program, tmp_path / "plain", "after"], text=True)
    before = home.snapshot()
    for launch in launched(identity, home, *program, ".", "after"):
        assert launch["output"].splitlines() == expected.splitlines()
    assert home.snapshot() == before


@each_method
def test_caches_stay_warm_and_a_writable_folder_is_real(identity, tmp_path):
    home = Home(tmp_path)
    warm = [
        "$HOME/.cache/huggingface/hub/anything",
        "$HOME/.triton/cache/kernel",
        "downloads/models--org--name/blobs/0",
        "prepared/squad/dataset_info.json",
        "prepared/squad/train.arrow",
        "out/fxgraph/ab/entry",
        "kept/log",
    ]
    cold = ["out/model.pt", "out/dataset_info.json", "out/CACHEDIR.TAG"]
    cold += ["out/v2/last.pt", "out/models--bert/last.pt"]
    cold += ["saved/dataset_info.json", "saved/rows.arrow", "saved/state.json"]
    line = f'for f in {" ".join(warm + cold)}; do test -e "$f" && echo "$f"; '
    line += 'mkdir -p "$(dirname "$f")"; touch "$f"; done; '
    line += "ln -sf ../out/model.pt kept; echo > kept/model.pt"
    first, second = launched(identity, home, "sh", "-c", line, writable=["kept"])
    assert first["output"] == ""
    assert second["output"].split() == [each.replace("$HOME", home.env["HOME"]) for each in warm]
    assert sorted(first["places"]) == ["out", "saved"]
    assert [each.name for each in home.project.iterdir()] == ["kept"]
    assert (home.project / "kept/log").exists()
    assert (tmp_path / "home/.cache/huggingface/hub/anything").exists()


@pytest.mark.parametrize(
    ("variable", "value", "entry", "is_let_through"),
    [
        ("HF_HOME", "/data", "/data/datasets/mine", False),
        ("HF_HOME", "/hf_home", "/hf_home/datasets/squad", True),
        ("HF_HOME", "/data", "/data/hub/models--org--name", True),
        ("HF_DATASETS_CACHE", "/pytorch-cache/data", "/pytorch-cache/data/mine", False),
        ("HF_DATASETS_CACHE", "/cache", "/cache/model.pt", False),
        ("TRITON_CACHE_DIR", "/triton", "/triton/ABC", True),
        ("TRITON_CACHE_DIR", "/my-cache", "/my-cache/project", False),
    ],
)
def test_a_cache_variable_exposes_no_other_files(variable, value, entry, is_let_through, tmp_path):
    (path := Path(f"{tmp_path}{entry}")).mkdir(parents=True)
    found = caches.cache_folders({variable: f"{tmp_path}{value}"}, tmp_path / "my-cache/project")
    assert (path.parent in found) == is_let_through


def test_where_nothing_works_bench_refuses_before_any_launch(tmp_path):
    command = [*running_as("nothing-works", tmp_path), BENCH, "run", "--script", "touch launched"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Nothing on this machine can keep a script away" in done.stderr
    assert "--allow writes" in done.stderr
    assert not list(tmp_path.iterdir())
    subprocess.run([*command, "--allow", "writes"], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "launched").exists()


def test_a_child_in_a_session_of_its_own_with_no_environment_is_ended_too(tmp_path):
    line = "(env -i setsid /bin/sh -c 'echo $$ > pid; exec /bin/sleep 600' &)"
    tree = ProcessTree(Program(["sh", "-c", line], tmp_path, {}), tmp_path / "log")
    assert tree.wait(30) == 0
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    child = psutil.Process(pid)
    assert tree.members() == [pid]
    tree.kill()
    assert not alive(child)


def test_what_was_held_back_is_said_once_in_one_line():
    protection, hub = Protection(), ["the Hugging Face Hub"]
    assert protection.held_back("a.py", [], []) is None
    assert protection.held_back("a.py", ["log", "out"], hub) == (
        "Held back from a.py: its changes to log, out; what it sent to the Hugging Face Hub. "
        "--writable PATH lets a folder through."
    )
    assert protection.held_back("b.py", ["out"], hub) is None
    assert "to a, b, c, d, e, 3 more places." in protection.held_back("b.py", list("abcdefgh"), [])


def test_only_a_folder_can_be_writable_and_a_tilde_is_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Protection([Path("~/out-v1.5")]).writable == [tmp_path / "out-v1.5"]
    (tmp_path / "log").touch()
    for path, problem in [("~/log", "a file"), ("~/new.csv", "a file"), ("~no-one/x", "no such")]:
        with pytest.raises(BenchError, match=problem):
            Protection([Path(path)])
