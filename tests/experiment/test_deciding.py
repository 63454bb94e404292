"""`--repeat auto`, `bench tune` and `bench bisect`, with real launches."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

import bench as api
from tests.commands import bench, invoke, running, show, wait_for
from tests.scripts.variants import written

pytestmark = pytest.mark.slow
SLOWER = ("time.sleep(0.01)", "time.sleep(0.2)")
SUMMED = ("model(inputs), targets)", 'model(inputs), targets, reduction="sum")')
BROKEN = ("import torch\n", "import missing_module\n")


@pytest.mark.thorough
def test_auto_drops_an_arm_that_does_other_work_and_stops_when_the_rest_is_settled(tmp_path):
    scripts = {"old": [], "slow": [SLOWER], "summed": [SUMMED]}
    arms = [f"--script={written(tmp_path, 'tiny', *each)}" for each in scripts.items()]
    rules = ["--repeat=auto", "--threshold=memory=0.9", "--set=max_steps=12"]
    printed = bench("run", *arms, *rules, cwd=tmp_path).stdout
    assert printed.split("\n")[1].startswith("Keep old.py: slow.py takes ")
    runs = api.load(tmp_path / "results")
    counts = runs["label"].value_counts()
    assert counts["summed.py"] == 1 and 3 <= counts["slow.py"] == counts["old.py"] < 24
    parities = dict(runs.dropna(subset="parity")[["label", "parity"]].values)
    assert parities == {"slow.py": "identical", "summed.py": "different"}
    found = api.compare(tmp_path / "results", baseline="old.py")["comparisons"]
    assert [each["verdict"] for each in found] == ["regression", "invalid"]


def test_tuning_resumes_and_adopts_no_speed_that_comes_from_less_work(tmp_path):
    knobs = [("time.sleep(0.01)", "time.sleep(float(sys.argv[1]))")]
    knobs += [("DataLoader(rows, 4,", "DataLoader(rows, int(sys.argv[2]),")]
    script = written(tmp_path, "tiny", "knobs", knobs) + " {wait} {batch}"
    words = ["tune", "--script", script, "--vary=wait=0.2,0.01", "--vary=batch=4,2"]
    words += ["--set=max_steps=9", "--budget=30m", "--out", results := tmp_path / "results"]
    with running(*words, log=tmp_path / "log") as process:
        wait_for(lambda: any('"heat"' in x.read_text() for x in results.glob("*/tuning.json")))
        process.send_signal(signal.SIGINT)
        process.wait(120)
    assert "bench resume" in (tmp_path / "log").read_text()
    printed = bench("resume", results).stdout
    (pasted,) = (shlex.split(line)[1] for line in printed.splitlines() if "--stack" in line)
    assert "knobs.py 0.01 4" in pasted
    assert {run["status"] for run in show(results)} == {"completed"}  # trials are no runs
    invoke("report", results, "--out", tmp_path / "report")
    rows = [x for x in (tmp_path / "report/report.md").read_text().splitlines() if "batch=2" in x]
    assert len(rows) == 2 and all("different work" in row for row in rows)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--script", "python -V", "--vary=n=1,2"], "the command has no {n}"),
        (["--job=smoke", "--stack=ddp", "--vary=learning_rate=1,2"], "leaves the work as it is"),
        (["--job=smoke", "--stack=ddp", "--allow=seed"], "tuning keeps the work"),
    ],
)
def test_tuning_refuses_before_it_launches(tmp_path, words, message):
    assert message in bench("tune", *words, cwd=tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


def git(repo, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *words], cwd=repo, text=True).strip()


def history(repo, *versions):
    """Commits each version of the module that the script runs, and returns the hashes."""
    (repo / "libs").mkdir(parents=True)
    (repo / "train.py").write_text("import training")
    git(repo, "init", "-q")
    for number, changes in enumerate(versions):
        written(repo / "libs", "tiny", "training", changes)
        git(repo, "add", ".")
        git(repo, "commit", "-q", "--allow-empty", "-m", f"Version {number}")
    return git(repo, "rev-list", "--reverse", "HEAD").split()


def bisect(repo, commits, code):
    script = shlex.join([sys.executable, "train.py"])
    ends = ["--good", commits[0], "--bad", commits[-1], "--script", script, "--json"]
    env = {"PYTHONPATH": str(repo / "libs")}  # into the checkout, as an editable install points
    return json.loads(bench("bisect", *ends, cwd=repo, code=code, env=env).stdout)


def test_bisect_names_the_commit_that_changed_the_work_and_leaves_the_checkout_alone(tmp_path):
    commits = history(repo := tmp_path / "repo", [], [], [SUMMED], [SUMMED])
    (repo / "train.py").write_text("unsaved work")
    found = bisect(repo, commits, code=0)
    assert (found["first_bad"], found["reason"]) == (commits[2], "work")
    assert found["causes"][0]["kind"] == "loss_scale"
    assert git(repo, "status", "--short") == "M train.py"


@pytest.mark.thorough
def test_bisect_names_no_commit_when_a_broken_one_may_be_the_culprit(tmp_path):
    commits = history(repo := tmp_path / "repo", [], [BROKEN], [SUMMED])
    found = bisect(repo, commits, code=3)
    assert (found["first_bad"], found["candidates"]) == (None, commits[1:])
    assert found["skipped"] == [commits[1]]


def test_bisect_refuses_what_it_could_only_get_wrong(tmp_path):
    good, bad = history(repo := tmp_path / "repo", [], [])
    for ends, script, message in [
        ((bad, good), "python train.py", "must be an ancestor"),
        (("v9", bad), "python train.py", "has no such commit"),
        ((good, bad), f"python {repo}/train.py", "every commit would run the same code"),
        ((good, bad), f"sh -c 'cd {repo}; python train.py'", f"it runs {repo}/train.py, which"),
    ]:
        words = ["--good", ends[0], "--bad", ends[1], "--script", script]
        assert message in bench("bisect", *words, cwd=repo, code=2).stderr
