"""Results that a release stored must open whole, with the same figures, in every later one."""

from pathlib import Path

import pytest
import torch

from bench.jobs.load import JobDraft
from bench.store import checkpoints
from bench.store.read import read_experiments
from bench.store.schema import RunRecord
from bench.worker import checkpoint
from bench.worker.place import Place
from bench.worker.reference import Reference
from tests.commands import compare, invoke, show
from tests.made_up import JOB, write_run

VERSION_1 = Path(__file__).parents[1] / "fixtures/results-v1"


def test_format_version_1(tmp_path):
    runs = show(VERSION_1)
    assert [(run["status"], run["steps"]) for run in runs] == [
        ("interrupted", 1),
        ("interrupted", 0),
        *[("completed", 20)] * 4,
    ]
    ddp = runs[2]
    assert (ddp["label"], ddp["restarts"], ddp["quality"]["f1"]) == ("ddp", 1, 36)
    assert ddp["fingerprint"] == "d07f76ecd1f7"
    figures = [ddp[key] for key in ("samples_per_second", "train_seconds", "final_loss")]
    assert figures == pytest.approx([148.164644, 6.730522, 1.552627])
    found = compare(VERSION_1, "--baseline", "ddp")["horovod"]
    assert (found["parity"], found["repeats"]) == ("identical", 2)
    assert found["speed_ratio"] == pytest.approx(0.864, abs=1e-3)
    (experiment,) = read_experiments(VERSION_1).values()
    assert [arm.label for arm in experiment.arms] == ["ddp", "horovod"]
    assert "Keep ddp for now" in invoke("report", VERSION_1, "--out", tmp_path).stdout


def test_a_job_that_version_1_stored_without_the_later_keys_still_means_the_same():
    (experiment,) = read_experiments(VERSION_1).values()
    stored = JOB.execution.values() | experiment.arms[0].job
    assert "schedule" not in stored
    job = JobDraft("smoke", "", {}).updated(stored, "").checked()
    assert job.values().items() >= stored.items()
    assert (job.recipe.optimizer, job.recipe.schedule, job.monitoring.checkpoint_every) == (
        "adamw",
        "linear",
        0,
    )


def test_peak_memory_that_counted_start_up_is_not_compared_in_silence(tmp_path):
    write_run(tmp_path / "old", "ddp")
    write_run(tmp_path / "new", "ddp", experiment="f", scores={"f1": "higher"})
    assert "count start-up" in " ".join(
        compare(tmp_path / "old", tmp_path / "new")["ddp"]["reasons"]
    )


def test_checkpoint_format_version_1(tmp_path):
    """A Linear(2, 1) from zero, after two steps of AdamW at a rate of 0.1 on the input (1, 2)."""
    run, record = (
        VERSION_1.with_name("checkpoint-v1"),
        RunRecord(id="", created="", label="", stack="", job=""),
    )
    assert checkpoints.is_whole(run, 2, record)
    model, runner = (
        torch.nn.Linear(2, 1),
        Reference(Place(0, 1, 0, torch.device("cpu"), tmp_path, 1), None),
    )
    checkpoint.load_weights(checkpoints.folder_of(run, 2), model)
    runner.prepare(model, lambda model: torch.optim.AdamW(model.parameters()), 1)
    scaler = torch.amp.GradScaler("cpu")
    checkpoint.load_state(checkpoints.folder_of(run, 2), runner, scaler)
    state = runner.optimizer.state[model.weight]
    assert model.weight.tolist() == [pytest.approx([-0.2, -0.2], rel=1e-3)]
    assert (state["step"], scaler.get_scale()) == (2, 128)
    assert state["exp_avg"].tolist() == [pytest.approx([0.19, 0.38])]
