"""Real libraries against a stand-in server: alone they upload, and under bench they only read.

Tests of a library that is absent skip. `make thorough` installs them all.
"""

import importlib.util
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from bench.launch import offline
from tests.commands import ROOT, bench, show, wait_for
from tests.experiment.test_checkouts import commit, git
from tests.publishing.stand_in import FILE, LIGHTNING, SCRIPTS, TRAINER, StandIn

pytestmark = pytest.mark.slow
HUB = "the Hugging Face Hub"
TRACKERS = {
    "wandb": "W&B",
    "mlflow": "MLflow",
    "comet_ml": "Comet",
    "neptune": "Neptune",
    "neptune_scale": "Neptune",
    "clearml": "ClearML",
}
OLDER_HUBS = sorted(ROOT.glob("build/trackers/hub-*"))


def installed(*names):
    return [name for name in names if importlib.util.find_spec(name)]


class Launch:
    """Runs a command, with the start-up file that bench gives each launch or without it."""

    def __init__(self, folder, command, watched, path=None, until=lambda _: False, **variables):
        scratch, home = folder / f"scratch-{watched}", folder / f"home-{watched}"
        scratch.mkdir(), home.mkdir()
        paths = [ROOT / "bench/observer/startup" if watched else None, path]
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_NUM_THREADS": "1", **variables}
        env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        # The stand-in has no storage server for Xet, and under bench none may be needed.
        ours = {"BENCH_OBSERVER": str(scratch), **offline.variables(env)}
        env |= ours if watched else {"HF_HUB_DISABLE_XET": "1"}
        log = scratch / "output"
        with StandIn() as self.server, log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            env |= self.server.variables
            child = subprocess.Popen(command, env=env, cwd=home, start_new_session=True, **streams)
            try:
                wait_for(lambda: child.poll() is not None or until(self.server), 100)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        self.code, self.output = child.wait(), log.read_text()
        noted = scratch / "held-back"
        self.held_back = set(noted.read_text().splitlines()) if noted.exists() else set()

    def assert_published_nothing(self, *services):
        assert self.code == 0, self.output
        assert self.server.changes == []
        assert self.held_back == set(services)


@pytest.mark.parametrize("version", [None, *OLDER_HUBS], ids=lambda path: path and path.name)
def test_the_hub_is_read_and_never_changed(tmp_path, version):
    command = [sys.executable, SCRIPTS / "uses_hub.py"]
    alone = Launch(tmp_path, command, False, version)
    assert alone.code == 0, alone.output
    assert {"POST /api/models/me/new/commit/main", "DELETE /api/repos/delete"} <= {
        *alone.server.changes
    }
    watched = Launch(tmp_path, command, True, version)
    watched.assert_published_nothing(HUB)
    assert FILE.decode() in watched.output


def test_a_data_set_is_not_pushed(tmp_path):
    pytest.importorskip("datasets")
    code = """import datasets
rows = datasets.Dataset.from_dict({"x": [1, 2]})
rows.push_to_hub("me/rows")
datasets.DatasetDict(train=rows).push_to_hub("rows", "other", revision="trial")"""
    alone = Launch(tmp_path, [sys.executable, "-c", code], False)
    assert "POST /api/datasets/me/rows/commit/main" in alone.server.changes, alone.output
    Launch(tmp_path, [sys.executable, "-c", code], True).assert_published_nothing(HUB)


def test_git_fetches_and_never_pushes(tmp_path):
    git(tmp_path, "init", "-q")
    commit(tmp_path, {"weights": ""})
    own = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "alias.up", "GIT_CONFIG_VALUE_0": "push"}
    for word, refuses, arrives in [("up", False, True), ("up", True, False), ("fetch", True, True)]:
        with StandIn() as server:
            env = os.environ | server.variables | own | (offline.variables(own) if refuses else {})
            address = server.url.replace("//", "//me:token@") + "/me/existing"
            command = ["git", word, address, "HEAD"]
            done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert bool(server.requests) == arrives
        assert ("held-back-by-bench" in done.stderr) != arrives


@pytest.mark.parametrize("name", TRACKERS)
def test_a_tracker_that_is_set_online_in_code_gets_nothing(tmp_path, name):
    if not installed(name):
        pytest.skip(f"{name} is not installed")
    command = [sys.executable, SCRIPTS / "uses_trackers.py", name]
    watched = Launch(tmp_path, command, True)
    watched.assert_published_nothing(TRACKERS[name])
    if name in ("wandb", "mlflow", "clearml"):
        assert FILE.decode() in watched.output
    # The stand-in cannot log Neptune's clients in, so their first request has to do.
    sent = "requests" if name.startswith("neptune") else "changes"
    assert getattr(watched.server, sent) == []
    alone = Launch(tmp_path, command, False, until=lambda server: getattr(server, sent))
    assert getattr(alone.server, sent), alone.output


@pytest.mark.parametrize(
    ("script", "trackers"),
    [
        pytest.param(TRAINER, ["wandb", "mlflow", "comet_ml", "clearml"], id="trainer"),
        pytest.param(LIGHTNING, ["wandb", "mlflow", "comet_ml"], id="lightning"),
    ],
)
def test_a_framework_trains_to_its_end_with_every_tracker_on(tmp_path, script, trackers):
    if installed(*trackers) != trackers:
        pytest.skip(f"needs {', '.join(trackers)}")
    alone = Launch(tmp_path, shlex.split(script), False, STEPS="7")
    assert sum("/commit/" in change for change in alone.server.changes) >= 2, alone.output
    words = ["--script", shlex.join([*shlex.split(script), *trackers]), "--repeat=1"]
    own = {"STEPS": "7", "HOME": str(tmp_path), "WANDB_LOG_MODEL": "checkpoint"}
    own |= {"HF_MLFLOW_LOG_ARTIFACTS": "1", "COMET_LOG_ASSETS": "1", "CLEARML_LOG_MODEL": "1"}
    with StandIn() as server:
        bench("run", *words, "--set=max_steps=20", env=server.variables | own, cwd=tmp_path)
    assert server.changes == []
    assert [run["status"] for run in show(tmp_path / "results")] == ["completed"]
