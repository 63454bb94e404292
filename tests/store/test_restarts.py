"""Resumed runs and checkpoints, against known answers."""

import json
import shutil
import subprocess
import sys

import pytest

from bench.analysis.groups import groups
from bench.analysis.results import load_results
from bench.errors import BenchError
from bench.experiment.locking import exclusive
from bench.experiment.unfinished import unfinished_work
from bench.report import tables
from bench.store import checkpoints
from bench.store.read import read_run
from bench.store.schema import ExperimentRecord, Owner, StoredArm
from bench.wire.rank_config import CHECKPOINT_FILES
from tests.commands import ROOT, compare, invoke, show
from tests.made_up import HOST, step_event, write_experiment, write_run


def write_launch(folder, first, seconds, launcher, ends=False):
    """Two ranks that take a step for each of `seconds`."""
    (folder / "events").mkdir(parents=True, exist_ok=True)
    steps = [step_event(n, t, turn=n - first + 1) for n, t in enumerate(seconds, first)]
    peaks = {
        "event": "peaks",
        "host_bytes": 1,
        "gpu_reserved_bytes": None,
        "gpu_allocated_bytes": None,
    }
    last = [{"event": "trained", "weights_digest": "w1"}, peaks] if ends else []
    for name, lines in {
        "rank-0": steps + last,
        "rank-1": steps + last,
        "launcher": launcher,
    }.items():
        (folder / f"events/{name}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in lines))


def phases(**starts):
    return [{"event": "phase", "name": name.strip("_"), "t": t} for name, t in starts.items()]


def resumed_run(results, label="a", alone=False, **more):
    """Killed 3 s after the checkpoint of step 4, and resumed for steps 5 to 14."""
    run = write_run(results, label, status=None, **more)
    saved = {"event": "checkpoint", "step": 4, "t": 29}
    scored = [{"event": "evaluation", "step": n, "scores": {"f1": 10 * n}} for n in (4, 6)]
    first = [*phases(startup=0, training=5, checkpoint=27), saved, *phases(training_=29), *scored]
    write_launch(run, 1, [10, 10, 1, 1, 1, 1, 1], first)
    sample = {"event": "sample", "phase": "training", "rank_memory_bytes": [1], "gpus": [], "t": 32}
    (run / "events/host-0.jsonl").write_text(json.dumps(sample) + "\n")
    second = [{"event": "resumed", "step": 4, "alone": alone}, *phases(startup=0, training=6)]
    second += [scored[1], {"event": "end", "status": "completed", "t": 32}]
    write_launch(run / "restart-1", 5, [9, 9, *[1] * 8], second, ends=True)
    return run


def test_steps_done_twice_count_once_and_restarts_are_kept_out_of_speed(tmp_path):
    (run,) = show(resumed_run(tmp_path, course={"target_score": 55}))
    assert (run["status"], run["steps"], run["restarts"], run["untimed_steps"]) == (
        "completed",
        14,
        1,
        4,
    )
    assert run["samples_per_second"] == pytest.approx(48)
    figures = [run[f"{name}_seconds"] for name in ("train", "wall", "checkpoint", "lost")]
    assert figures == pytest.approx([48, 64, 2, 3])
    assert run["phase_seconds"]["startup"] == 11
    assert sum(run["phase_seconds"].values()) == pytest.approx(64)
    assert [each["step"] for each in run["evaluations"]] == [4, 6]
    assert (run["steps_to_target"], run["seconds_to_target"]) == (6, pytest.approx(40))


def test_events_cut_off_before_a_restart_are_named(tmp_path):
    file = resumed_run(tmp_path) / "events/rank-1.jsonl"
    file.write_text(file.read_text()[:700])
    (run,) = show(tmp_path)
    assert run["train_seconds"] is None
    assert "the events before the restart at step 4 are cut off" in " ".join(run["warnings"])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda lines: lines[:2], "the events before the restart at step 4 are cut off"),
        (lambda lines: [*lines[:5], "\0\0\n", *lines[6:]], "launcher.jsonl has 1 unreadable"),
    ],
)
def test_so_is_damage_to_an_earlier_launchs_evaluations(tmp_path, spoil, words):
    file = resumed_run(tmp_path) / "events/launcher.jsonl"
    file.write_text("".join(spoil(file.read_text().splitlines(keepends=True))))
    assert words in " ".join(show(tmp_path)[0]["warnings"])


def test_peak_memory_is_that_of_all_launches(tmp_path):
    sizes = {"host_bytes": 700, "gpu_reserved_bytes": 900, "gpu_allocated_bytes": 800}
    with (resumed_run(tmp_path) / "events/rank-1.jsonl").open("a") as file:
        print(json.dumps({"event": "peaks_so_far", **sizes}), file=file)
    (run,) = show(tmp_path)
    names = ("host_memory", "gpu_allocated", "gpu_memory")
    assert [run[f"peak_{name}_bytes"] for name in names] == [700, 800, 900]


def test_a_repeat_that_did_not_take_turns_is_left_out_of_the_speed_ratio(tmp_path):
    shared = {"repeat": 7, "arms": ["old", "new"]}
    write_run(tmp_path, "old", **shared)
    resumed_run(tmp_path, "new", alone=True, **shared)
    alone = compare(tmp_path, "--baseline", "old")["new"]
    assert (alone["speed_ratio"], alone["metrics"][0]["verdict"]) == (None, "inconclusive")
    found = compare(write_experiment(tmp_path), "--baseline", "old")["new"]
    assert found["speed_ratio"] == pytest.approx(1, abs=0.01)
    assert (
        "leaves out 1 repeat in which an arm went on alone, after a resume" in found["reasons"][0]
    )


@pytest.mark.parametrize(
    ("mode", "steps", "ratio"), [("lockstep", 8, None), ("lockstep", 12, 2), ("sequential", 8, 2)]
)
def test_so_is_one_in_which_an_arm_went_on_after_the_other_had_stopped(
    tmp_path, mode, steps, ratio
):
    shared = {"arms": ["old", "new"], "mode": mode, "planned_steps": 14, "job_steps": 14}
    shared["course"] = {"target_score": 55, "stop_at_target": True}
    for label, speed, last in (("old", 100, 12), ("new", 200, steps)):
        run = write_run(tmp_path, label, speed, steps=last, **shared)
        scored = {"event": "evaluation", "step": last, "scores": {"f1": 60}}
        with (run / "events/launcher.jsonl").open("a") as file:
            print(json.dumps(scored), file=file)
    found = compare(tmp_path, "--baseline", "old")["new"]
    assert found["speed_ratio"] == pytest.approx(ratio)
    assert ("leaves out 1 repeat" in " ".join(found["reasons"])) == (ratio is None)
    (group,) = groups(load_results([tmp_path]), "old")
    assert ("leaves out 1 repeat" in " ".join(tables.warnings(group))) == (ratio is None)


def save(run, step):
    draft = checkpoints.new_draft(run)
    for name in CHECKPOINT_FILES:
        (draft / name).write_text(f"{name} of {step}")
    checkpoints.seal(draft, step, checkpoints.job_digest(read_run(run).record))
    with (run / "events/launcher.jsonl").open("a") as file:
        print(json.dumps({"event": "checkpoint", "step": step, "t": 9}), file=file)
    checkpoints.publish(draft, step)


def restarts(mode, *folders, retry=False, repeat=1):
    empty = {"stack": "", "python": None, "env": {}, "workers": 2, "options": {}, "job": {}}
    arms = [StoredArm(label=label, versions={}, contents={}, **empty) for label in "ab"]
    record = ExperimentRecord(
        id="e", created="", job="", mode=mode, repeats=1, host=HOST, arms=arms
    )
    return unfinished_work(record, list(map(read_run, folders)), repeat, retry).get(repeat, {})


def work(*arguments, **named):
    found = restarts(*arguments, **named)
    return {label: each and (each.step, each.alone) for label, each in found.items()}


def test_a_resume_takes_the_latest_checkpoint_that_is_whole_and_has_its_events(tmp_path):
    run = write_run(tmp_path, "a", status=None)
    for step in (4, 8, 12):
        save(run, step)
    checkpoints.new_draft(run)  # the kill came during the next one
    assert checkpoints.steps(run) == [8, 12]
    assert work("sequential", run) == {"a": (12, False), "b": None}
    (checkpoints.folder_of(run, 12) / CHECKPOINT_FILES[0]).write_text("model.safetensors of 13")
    assert work("sequential", run)["a"] == (8, False)
    launcher = run / "events/launcher.jsonl"
    whole = launcher.read_text()
    launcher.write_text("".join(whole.splitlines(keepends=True)[:-2]))
    assert work("sequential", run)["a"] == (0, False)
    launcher.write_text(whole)
    events = run / "events/rank-1.jsonl"
    events.write_text("".join(events.read_text().splitlines(keepends=True)[:7]))
    assert work("sequential", run)["a"] == (0, False)
    assert restarts("sequential", run)["a"].passed_over == [
        f"The checkpoint of step {step} was passed over, as the events of step 7 are lost."
        for step in (8, 12)
    ]


def test_arms_in_lockstep_go_on_from_one_step(tmp_path):
    a, b = (write_run(tmp_path, label, status=None) for label in "ab")
    finished = write_run(tmp_path, "b", experiment="f")
    assert work("lockstep", a, finished) == {"a": (0, False), "b": None}
    for run, step in ((a, 4), (b, 4), (a, 8)):
        save(run, step)
    assert work("lockstep", a, b) == {"a": (4, False), "b": (4, False)}
    assert work("lockstep", a, finished) == {"a": (8, True)}
    save(a, 12)
    assert work("lockstep", a, b) == {"a": (12, True), "b": (4, True)}


def test_only_the_latest_experiments_refusal_fails_a_resume(tmp_path):
    results = shutil.copytree(ROOT / "tests/fixtures/results-v1", tmp_path / "results")
    (latest,) = (folder for folder in results.iterdir() if folder.is_dir())
    record = json.loads((latest / "experiment.json").read_text())
    (abandoned := results / "abandoned").mkdir()
    changes = {"id": "abandoned", "created": "2020-01-01T00:00:00+00:00", "repeats": 0}
    (abandoned / "experiment.json").write_text(json.dumps(record | changes))
    assert "abandoned is left as it is" in invoke("resume", results).stderr
    with exclusive(latest):
        assert "is still running" in invoke("resume", results, code=2).stderr


def test_a_runs_own_failure_is_retried_only_on_request(tmp_path):
    a, b = write_run(tmp_path, "a", status="failed"), write_run(tmp_path, "b")
    assert (work("sequential", a, b), work("sequential", a, b, retry=True)) == (
        {},
        {"a": (0, False)},
    )


def test_an_arm_that_failed_its_probe_does_not_make_its_rivals_run_again(tmp_path):
    unfit = write_run(tmp_path, "a", status="failed", steps=0)
    write_launch(unfit, 1, [], [{"event": "end", "status": "failed", "t": 0, "cause": "error"}])
    rivals = [write_run(tmp_path, "b", repeat=repeat) for repeat in (1, 2)]
    assert work("lockstep", unfit, *rivals, repeat=2) == {}


@pytest.mark.parametrize(
    ("change", "words"), [({"format_version": 3}, "Upgrade bench"), ({"job": "x"}, "another job")]
)
def test_a_newer_or_foreign_checkpoint_is_refused(tmp_path, change, words):
    save(run := write_run(tmp_path, "a", status=None), 4)
    manifest = checkpoints.folder_of(run, 4) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(BenchError, match=words):
        work("sequential", run)


def test_another_hosts_run_stops_showing_as_running_when_its_process_goes(tmp_path):
    run = write_run(tmp_path, "a", status=None, owner=Owner(host="elsewhere", pid=1, started=0))
    code = "import pathlib, sys, bench.store.owner as o; f = o.hold(pathlib.Path(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-uc", f"{code}; print(); input()", run], **pipes
    ) as owner:
        owner.stdout.readline()
        assert show(run)[0]["status"] == "running"
        owner.kill()
    assert show(run)[0]["status"] == "interrupted"
