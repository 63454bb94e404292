"""The nightly script, with real environments, and its workflows."""

import itertools
import json
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.cache import cache_dir
from bench.cli.nightly import read_gate
from bench.experiment import environments, nightly
from bench.experiment.narrowing import Narrowed, narrow
from tests.commands import ROOT, bench, invoke, show
from tests.logs import check_real_trainer_logs
from tests.made_up import WOBBLE, write_experiment
from tests.scripts.variants import written

ENVIRONMENTS = Path(__file__).parents[1] / "fixtures"


def verdict_by_the_manual(metrics):
    speed, memory = metrics["speed"], metrics["peak_memory"]
    is_slower = speed["high"] < 1 and speed["estimate"] < 0.97
    if is_slower or (memory["low"] > 1 and memory["estimate"] > 1.1):
        return "regression"
    return "pass" if speed["low"] >= 0.97 and memory["high"] <= 1.1 else "inconclusive"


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
        "--run-args", "--job smoke --set max_steps=6 --set max_eval_examples=0 --no-profile",
        "--repeat", 3, "--extra", "1s",
        env={"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "PIP_COMPILE": "0"},
        code=None,
    )  # fmt: skip
    (found,) = json.loads((out / "verdict.json").read_text())["comparisons"]
    assert (found["parity"], found["repeats"]) == ("equivalent", 3)
    # The real limits hold. The machine decides the intervals, and they must decide the night.
    verdict = verdict_by_the_manual({each["name"]: each for each in found["metrics"]})
    code, annotation, nights = {
        "pass": (0, "::notice::The candidate passes.", 0),
        "inconclusive": (0, "::warning::Inconclusive, night 2;", 2),
        "regression": (1, "::error::The verdict is regression.", 0),
    }[verdict]
    assert (found["verdict"], done.returncode) == (verdict, code)
    assert annotation in done.stdout
    assert len(json.loads((state / "inconclusive-nights.json").read_text())) == nights
    assert found["probe_deviation"] < 1e-4
    assert found["changed_packages"]["torch"]["baseline"].startswith("2.5.1")
    assert "transformers 4.46.3 to 5." in (tmp_path / "summary").read_text()
    assert len(show(state / "results")) == 6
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--script", "/usr/bin/python3 lock.txt"], "plain `python` or launcher"),
        (["--script", "python missing.py"], "There is no missing.py"),
        (["--stack", "dpp"], "There is no stack 'dpp'"),
        (["--script", "python -m train", "--run-args=--job smoke"], "brings its own job"),
        (["--run-args=--jb smoke"], "--run-args: No such option"),
        (["--run-args=--job 'smoke"], "--run-args: No closing quotation"),
        (["--run-args=--stack fsdp"], "takes no --stack"),
        (["--compare-args=--junit x.xml"], "--compare-args takes"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_built(tmp_path, monkeypatch, words, message):
    (tmp_path / "lock.txt").write_text("")
    monkeypatch.chdir(tmp_path)
    invoke("nightly", "--lock=lock.txt", "--candidate=lock.txt", *words, code=1)
    assert message in (tmp_path / "nightly/out/summary.md").read_text().replace("\\", "")
    assert not (tmp_path / "nightly/envs").exists()


@pytest.mark.slow
def test_a_sound_request_for_a_script_is_not_refused(tmp_path):
    gate = read_gate('script:run="python -m train"', 3, "1m", None, "--threshold 0.5", tmp_path)
    assert gate.refuse_if_wrong() is None


@given(st.integers(1, 40).flatmap(lambda n: st.tuples(*[st.integers(0, n - 1)] * 2, st.just(n))))
def test_one_guilty_package_is_named_even_if_it_needs_another_to_run(numbers):
    guilty, needed = (f"p{number}" for number in numbers[:2])
    changed = [f"p{number}" for number in range(numbers[2])]

    def trial(upgraded):
        if guilty not in upgraded:
            return "passes"
        return "fails" if needed in upgraded else "unclear"

    assert narrow(changed, trial) == Narrowed([guilty], is_sure=True)


def test_no_package_is_named_without_a_trial_that_confirms_it():
    outcomes = iter(["passes", "out_of_time"])
    assert narrow(list("abcd"), lambda _: next(outcomes)) == Narrowed(["c", "d"], False, True)
    assert not narrow(list("abcd"), lambda _: "unclear").is_sure


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files |= {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.mark.slow
@pytest.mark.thorough
def test_of_five_changed_packages_the_one_that_slowed_a_script_is_named(tmp_path):
    names = ["alpha", "bravo", "charlie", "delta", "echo"]
    write_wheel(tmp_path, "borrowed", "1", {"borrowed.pth": sysconfig.get_path("purelib")})
    for name, version in itertools.product(names, "12"):
        seconds = 0.05 if (name, version) == ("delta", "2") else 0.002
        write_wheel(tmp_path, name, version, {f"{name}.py": f"SECONDS = {seconds}"})
    for file, pin in (("lock.txt", "==1"), ("new.txt", "")):
        lines = ["--no-index", f"--find-links {tmp_path}", "borrowed", *(x + pin for x in names)]
        (tmp_path / file).write_text("\n".join(lines))
    waits = f"time.sleep(sum(__import__(name).SECONDS for name in {names}))"
    written(tmp_path, "tiny", "train", [("time.sleep(0.01)", waits)])
    words = ["--lock=lock.txt", "--candidate=new.txt", "--script=python train.py", "--repeat=3"]
    words += ["--run-args=--set max_steps=12", "--compare-args=--threshold 0.4"]
    printed = bench("nightly", *words, cwd=tmp_path, code=1).stdout
    assert "is regression. The cause is the change of delta (1 to 2)." in printed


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
    assert nightly.Judging(baseline="old").verdict_on(experiment, tmp_path).verdict == verdict
    assert json.loads((tmp_path / "verdict.json").read_text())["verdict"] == verdict
    assert nightly.outcome(verdict, 1)[0] == code


def test_the_gates_rules_also_say_when_to_stop(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(nightly, "run_in_subprocess", lambda *given: asked.extend(given))
    running = "--budget 20m --allow writes --launcher local"
    gate = read_gate("ddp", 4, "9m", running, "--threshold f1=2 --allow=unknown", tmp_path)
    gate.run(tmp_path / "results")
    options, cluster = asked
    request = options.request()
    assert (request.auto.thresholds, request.auto.allowed) == (["f1=2"], ["unknown"])
    assert (request.auto.least, request.auto.extra_seconds) == (4, 540)
    assert (request.budget_seconds, options.writable) == (1200, (Path("/"),))
    assert [arm.python for arm in request.arms] == [
        str(tmp_path / label / "bin/python") for label in ("baseline", "candidate")
    ]
    assert cluster.launcher == "local"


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
    assert environments.indexes_for(lock) == []
    lock.write_text("numpy==2.0\ntorch==2.6.0+cpu\ntorchvision==0.21.0+cpu\n")
    assert environments.indexes_for(lock) == [
        "--extra-index-url=https://download.pytorch.org/whl/cpu"
    ]
