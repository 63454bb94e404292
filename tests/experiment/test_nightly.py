"""The nightly script, with real environments, and its workflows."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from bench.cache import cache_dir
from bench.experiment import nightly
from tests.commands import ROOT, bench, show
from tests.logs import check_real_trainer_logs
from tests.made_up import WOBBLE, write_experiment

ENVIRONMENTS = Path(__file__).parents[1] / "fixtures"


@pytest.mark.slow
def test_a_night_with_an_older_torch_and_transformers_4_as_the_baseline(tmp_path, monkeypatch):
    # Python compiles the tenth of these packages that is used, which is a minute less than pip.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    envs = cache_dir() / "test-environments"  # gigabytes, so the baseline is kept between runs
    state, out = tmp_path / "state", tmp_path / "out"
    state.mkdir()
    (state / "inconclusive-nights.json").write_text('["2026-01-01"]')
    done = bench(
        "nightly", "--lock", ENVIRONMENTS / "old-environment.txt",
        "--candidate", ENVIRONMENTS / "new-environment.txt",
        "--envs", envs, "--state", state, "--out", out,
        "--run-args", "--job smoke --set max_steps=6 --set max_eval_examples=0",
        # One repeat cannot be conclusive, and with limits this wide three cannot fail.
        "--repeat", 1, "--compare-args", "--threshold 0.99 --threshold peak_memory=0.99",
        env={"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "PIP_COMPILE": "0"},
    )  # fmt: skip
    assert "::notice::The candidate passes." in done.stdout
    (found,) = json.loads((out / "verdict.json").read_text())["comparisons"]
    assert (found["parity"], found["repeats"]) == ("equivalent", 3)
    assert found["probe_deviation"] < 1e-4
    assert found["changed_packages"]["torch"]["baseline"].startswith("2.5.1")
    assert "transformers 4.46.3 to 5." in (tmp_path / "summary").read_text()
    assert len(show(state / "results")) == 6
    assert json.loads((state / "inconclusive-nights.json").read_text()) == []
    for name in ("junit.xml", "bencher.json", "github-action-benchmark.json", "report/index.html"):
        assert (out / name).stat().st_size
    old = {"program": [envs / "baseline/bin/python", "-I", "-c"], "code": 1}
    assert "No module named 'bench'" in bench("import bench", **old).stderr
    missing = bench(
        "run", "--stack", f"horovod:python={envs}/baseline/bin/python", code=2, cwd=tmp_path
    )
    assert "bench setup horovod" in missing.stderr
    checked = bench("stacks", "--check", f"trainer:python={envs}/baseline/bin/python,label=old")
    assert "old passes" in checked.stdout  # it accumulates by other rules than today's
    # This Trainer's logged rates count the planned steps.
    check_real_trainer_logs(envs / "baseline/bin/python", tmp_path)


@pytest.mark.slow
def test_an_environment_that_cannot_be_built_fails_the_night(tmp_path):
    (tmp_path / "lock.txt").write_text("./no-such-package")
    arguments = ["--lock", "lock.txt", "--candidate", "lock.txt"]
    done = bench("nightly", *arguments, cwd=tmp_path, code=1)
    assert "::error::The verdict is invalid" in done.stdout
    assert "pip install" in (tmp_path / "nightly/out/summary.md").read_text()


@pytest.mark.parametrize(
    ("changes", "verdict", "code"),
    [
        ({"ratios": [0.9 * ratio for ratio in WOBBLE]}, "regression", 1),
        ({"status": "failed"}, "invalid", 1),
        ({"ratios": [0.9, 1.1]}, "inconclusive", 0),
    ],
)
def test_verdicts_decide_the_job(tmp_path, changes, verdict, code):
    experiment = write_experiment(tmp_path / "results", **changes)
    assert nightly.verdict_on(experiment, tmp_path, ["--baseline", "old"]) == verdict
    assert nightly.outcome(verdict, 1)[0] == code


def test_the_gates_rules_also_say_when_to_stop():
    arguments = ["--threshold", "f1=2", "--price", "3", "--allow=unknown"]
    assert nightly.rules_among(arguments) == ["--threshold=f1=2", "--allow=unknown"]


def test_the_third_inconclusive_night_running_fails(tmp_path):
    days = [1, 2, 3, 4, 5, 5, 6, 7]
    verdicts = ["inconclusive"] * 2 + ["pass"] + ["inconclusive"] * 5
    levels = [
        nightly.outcome(verdict, nightly.inconclusive_nights(tmp_path / "n", verdict, str(day)))[:2]
        for day, verdict in zip(days, verdicts, strict=True)
    ]
    assert (
        levels == [(0, "warning")] * 2 + [(0, "notice")] + [(0, "warning")] * 3 + [(1, "error")] * 2
    )


@pytest.mark.slow
def test_the_workflows_pass_actionlint():
    tools = cache_dir() / "test-tools"
    program = shutil.which("actionlint") or tools / "bin/actionlint"
    if not Path(program).exists():
        if not shutil.which("micromamba"):
            pytest.skip("install actionlint, or micromamba to fetch it")
        bench(
            "create", "-y", "-p", tools, "-c", "conda-forge", "actionlint", program=["micromamba"]
        )
    workflows = sorted((ROOT / ".github/workflows").glob("*.yml"))
    done = subprocess.run([program, *workflows], cwd=ROOT, capture_output=True, text=True)
    assert (len(workflows), done.returncode, done.stdout) == (4, 0, "")


def test_a_frozen_torch_build_brings_the_index_that_has_it(tmp_path):
    (lock := tmp_path / "lock.txt").write_text("numpy==2.0+cpu\ntorch==2.6.0\n")
    assert nightly.indexes_for(lock) == []
    lock.write_text("numpy==2.0\ntorch==2.6.0+cpu\ntorchvision==0.21.0+cpu\n")
    assert nightly.indexes_for(lock) == ["--extra-index-url=https://download.pytorch.org/whl/cpu"]
