"""Every built-in stack, and a third party's, with real ranks."""

import shutil
import sys
from pathlib import Path

import pytest

from bench.store import checkpoints
from bench.worker.survey import refusals
from tests.commands import (
    ROOT,
    SHORT,
    alive,
    answers,
    bench,
    compare,
    events,
    invoke,
    losses,
    running,
    show,
    stacks,
    wait_for,
)
from tests.made_up import JOB

pytestmark = pytest.mark.slow
ARMS = ["ddp", "horovod", "fsdp", "deepspeed", "deepspeed:stage=3", "accelerate", "trainer"]


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """Repeat 1 runs unbroken. In repeat 2, bench is killed a step after the checkpoints."""
    results = tmp_path_factory.mktemp("results")
    job = [
        *SHORT,
        "--set",
        "checkpoint_every=3",
        "--set",
        "global_batch=8",
        "--set",
        "micro_batch=2",
    ]
    with running(
        "run", *job, *stacks(*ARMS), "--repeat", 2, "--out", results, log=results / "log"
    ) as process:

        def past_the_checkpoint():
            assert process.poll() is None, (results / "log").read_text()
            files = results.glob("*/*-r2/events/rank-1.jsonl")
            return sum('"step":4,' in file.read_text() for file in files) == len(ARMS)

        wait_for(past_the_checkpoint, 900)
        family = process.children(recursive=True)
        process.kill()
    wait_for(lambda: not any(map(alive, family)), 15)
    assert [run["status"] for run in show(results)] == ["completed"] * 7 + ["interrupted"] * 7
    bench("resume", results)
    return results


def test_all_stacks_do_identical_work_and_share_a_report(experiment, tmp_path):
    found = compare(experiment, "--baseline", "ddp")
    assert {label: each["parity"] for label, each in found.items()} == dict.fromkeys(
        ARMS[1:], "identical"
    )
    assert max(each["loss_drift"] for each in found.values()) < 1e-3
    for run in show(experiment):
        assert run["conduct"] == dict.fromkeys(
            ("weights_dtype", "optimizer_state_dtype", "reduction_dtype"), "float32"
        )
        assert run["phase_seconds"]["optimizer"] > 0
        sharded = run["stack"] in ("fsdp", "deepspeed")
        assert run["communication_seconds_per_step"] > 0
        # Every stack reduces the 4.4 million gradients at least once. Only some gather weights.
        assert run["reduced_bytes_per_step"] > 4 * 4.3e6
        assert ((run["gathered_bytes_per_step"] or 0) > 4 * 4.3e6) == sharded
    invoke("report", experiment, "--out", tmp_path)
    rows = [x for x in (tmp_path / "report.md").read_text().splitlines() if "| 2 of 2 |" in x]
    assert {row.split(" | ")[0].removeprefix("| ") for row in rows} == set(ARMS)


@pytest.mark.parametrize("arm", ARMS)
def test_a_killed_run_resumes_to_the_same_losses_and_predictions(experiment, arm):
    unbroken, resumed = (run for run in show(experiment) if run["label"] == arm)
    assert (resumed["status"], resumed["steps"], resumed["restarts"]) == ("completed", 6, 1)
    assert '"step":3' in Path(resumed["path"], "restart-1/events/launcher.jsonl").read_text()
    assert losses(resumed) == losses(unbroken)
    assert answers(resumed) == answers(unbroken)
    assert resumed["lost_seconds"] >= unbroken["lost_seconds"] == 0 < resumed["checkpoint_seconds"]
    assert sum(resumed["phase_seconds"].values()) == pytest.approx(
        resumed["wall_seconds"], rel=0.02
    )
    assert checkpoints.steps(Path(resumed["path"])) == []


def test_the_check_passes_every_stack_and_an_installed_one_and_finds_flaws(tmp_path, plugins):
    package = shutil.copytree(ROOT / "examples/runner", tmp_path / "package")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    bench("--target", tmp_path / "site", package, program=pip)
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{plugins['PYTHONPATH']}"}
    env["TORCH_EXTENSIONS_DIR"] = str(tmp_path / "compiled")
    honest = [*(arm.replace("=3", "=1") for arm in ARMS), "one-bucket", "frugal"]
    checked = [word for arm in (*honest, "undivided", "unclipped") for word in ("--check", arm)]
    *passed, undivided, unclipped = bench("stacks", *checked, env=env, code=1).stdout.splitlines()
    assert [line.partition(" passes: ")[0] for line in passed] == honest
    assert all("its checkpoint is right" in line for line in passed)
    assert "fails: against the reference, probe step 1 (fp32): gradient norm" in undivided
    assert unclipped.startswith("unclipped fails")
    assert not (tmp_path / "compiled").exists()  # DeepSpeed's extension would take minutes

    job = [*SHORT, "--set", "checkpoint_every=0.001s", "--repeat", 1, "--out", tmp_path / "r"]
    bench("run", *job, *stacks("one-bucket", "released"), env=env)
    run, released = show(tmp_path / "r")
    assert (run["status"], run["reduced_bytes_per_step"]) == ("completed", 4 * 4_369_666)
    assert released["quality"] == run["quality"]
    unsaved = ["does not set resumable" in " ".join(each["warnings"]) for each in (run, released)]
    assert unsaved == [False, True]
    saves = events(run["path"], "launcher", "checkpoint")
    assert [each["step"] for each in saves] == [1, 2, 3, 4, 5]  # paced by time, so not the last
    assert events(run["path"], "rank-1", "peaks_so_far")[0]["host_bytes"] > 10**8


@pytest.mark.parametrize(
    ("runner", "settings", "words"),
    [
        ("fsdp:FSDP", {"optimizer": "adafactor"}, "Set optimizer=adamw"),
        ("deepspeed:DeepSpeed", {"optimizer": "adafactor"}, "Set optimizer=adamw"),
        ("deepspeed:DeepSpeed", {"precision": "fp16", "mixed_precision": True}, "precision=bf16"),
        ("deepspeed:DeepSpeed", {"stage": 3, "compile": True}, "Set compile=false"),
    ],
)
def test_what_a_stack_cannot_run_is_refused_with_the_reason(runner, settings, words):
    usual = JOB.values() | {"stage": 2, "mixed_precision": False, "precision": "fp16"}
    fine, refused = refusals(
        [(f"bench_runners.{runner}", job) for job in (usual, usual | settings)]
    )
    assert fine is None
    assert words in refused
