"""Real ranks that die, and a bench that is interrupted or killed."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from bench.planning import models
from bench.store import checkpoints
from tests.commands import (
    AFRESH,
    BENCH,
    FORKING,
    SHORT,
    alive,
    answers,
    bench,
    compare,
    invoke,
    losses,
    running,
    show,
    stacks,
    training_ranks,
    wait_for,
)
from tests.made_up import JOB, write_run

pytestmark = pytest.mark.slow
LONG = ["--job", "smoke", "--set", "max_steps=100000", "--repeat", 1]


def test_a_failing_rank_fails_its_run_with_its_error_and_the_others_go_on(tmp_path, plugins):
    arms = stacks(
        "troubled:trouble=raise,label=a",
        "troubled:trouble=nan,label=b",
        "troubled:trouble=raise,at_step=1,label=c",
        "troubled:trouble=greed,at_step=1,label=d",
        "ddp",
    )
    done = bench("run", *SHORT, *arms, "--repeat", 1, "--out", tmp_path, env=plugins, code=1)
    runs = {run["label"]: run for run in show(tmp_path)}
    assert [runs[label]["status"] for label in "abc"] == ["failed"] * 3
    assert runs["a"]["error"].startswith("rank 1: ValueError: the gasket blew")
    assert "at step 4 the loss is" in runs["b"]["error"]
    assert runs["c"]["error"].startswith("in the parity probe, rank 1: ValueError")
    assert [runs[label]["failure"] for label in "abcd"] == [*["error"] * 3, "out_of_memory"]
    assert "out of memory at micro_batch=12. Set micro_batch=6" in runs["d"]["error"]
    invoke("report", tmp_path, "--baseline", "ddp", "--out", tmp_path / "report")
    report = (tmp_path / "report/report.md").read_text()
    assert "d did not fit in memory" in report and "GiB on each rank" in report
    assert "Nothing is unfinished" in invoke("resume", tmp_path, code=1).stderr
    assert (runs["a"]["steps"], runs["ddp"]["steps"], runs["ddp"]["status"]) == (3, 6, "completed")
    assert "the gasket blew" in done.stdout
    assert {found["verdict"] for found in compare(tmp_path, "--baseline", "ddp").values()} == {
        "invalid"
    }


def test_a_killed_rank_ends_its_run_although_its_peer_would_wait(tmp_path):
    with running(
        "run",
        *LONG,
        "--stack",
        "horovod",
        "--mode",
        "sequential",
        "--out",
        tmp_path,
        log=tmp_path / "log",
    ) as process:
        first, second = training_ranks(tmp_path, "1-horovod-r1")
        second.kill()
        assert process.wait(30) == 1
    (run,) = show(tmp_path)
    assert (run["status"], run["failure"]) == ("failed", "killed")
    assert run["error"].startswith("rank 1 was killed by signal 9")
    assert not alive(first)


def test_killing_bench_leaves_no_process_not_even_a_stopped_one_or_a_grandchild(tmp_path, plugins):
    arms = stacks("horovod", "troubled:trouble=child")
    arguments = ["run", *LONG, *arms, "--out", tmp_path]
    with running(*arguments, log=tmp_path / "log", env=plugins, program=AFRESH) as process:
        ranks = training_ranks(tmp_path, "1-horovod-r1")
        wait_for(lambda: any(child.name() == "sleep" for child in process.children(recursive=True)))
        assert [run["status"] for run in show(tmp_path)] == ["running"] * 2
        assert "still running" in bench("resume", tmp_path, code=2).stderr
        family = process.children(recursive=True)
        wait_for(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
        process.kill()
    assert len(family) >= 6
    wait_for(lambda: not any(map(alive, family)), 15)
    assert [run["status"] for run in show(tmp_path)] == ["interrupted"] * 2


def test_a_hung_rank_is_named_with_its_stack(tmp_path, plugins):
    arm = stacks("troubled:seconds=900,at_step=2")
    bench("run", *SHORT, *arm, "--set", "hang_seconds=12", "--out", tmp_path, env=plugins, code=1)
    (run,) = show(tmp_path)
    assert (run["status"], run["failure"]) == ("failed", "hang")
    assert "rank 1 hung: no progress for 12.0 s" in run["error"]
    assert re.search(r'first:\n  File ".*flawed_runners.py", line \d+ in step', run["error"])


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 2 MiB, in a mount namespace that ends with the test."""
    script = f"mount -t tmpfs -o size=2m none {tmp_path} && echo mounted && exec cat"
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_disk_costs_a_checkpoint_or_a_restart_and_no_other_run(tmp_path, small_disk):
    earlier = write_run(small_disk, "earlier")
    job = ["--set", "max_steps=40", "--set", "checkpoint_every=2", "--set", "global_batch=8"]
    arguments = [*SHORT, *job, "--stack", "ddp", "--repeat", 1, "--out", small_disk]
    with running("run", *arguments, log=tmp_path / "log") as process:
        wait_for(lambda: "checkpoint could not be written" in (tmp_path / "log").read_text())
        with (small_disk / "filler").open("wb", buffering=0) as filler:
            while process.poll() is None:  # also whatever a discarded checkpoint sets free
                with suppress(OSError):
                    filler.write(bytes(2**16))
                time.sleep(0.002)
    assert process.wait() == 1
    assert "the disk is full" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert [run["status"] == "completed" for run in show(small_disk)] == [True, False]

    (small_disk / "filler").unlink()
    bench("resume", small_disk)
    first, second = show(small_disk)
    assert (first["path"], first["status"]) == (str(earlier), "completed")
    assert (second["status"], second["steps"], second["restarts"]) == ("completed", 40, 1)
    assert "No space left on device" in " ".join(second["warnings"])


@pytest.mark.thorough
def test_two_experiments_share_a_new_cache_and_a_results_folder_that_is_being_read(tmp_path):
    cache, results = tmp_path / "cache", tmp_path / "results"
    model = models.fetch(JOB.recipe.model)
    job = [*SHORT, "--set", f"model={model}", "--set", "checkpoint_every=1", "--workers", 1]
    arguments = ["run", *job, "--stack", "ddp", "--repeat", 1, "--out", results]
    env, seen = {"BENCH_CACHE": str(cache)}, set()
    with (
        running(*arguments, log=tmp_path / "a", env=env) as a,
        running(*arguments, log=tmp_path / "b", env=env) as b,
    ):
        wait_for(lambda: list(results.glob("*/*/run.json")))
        invoke("report", results, "--out", tmp_path / "report")
        while a.poll() is None or b.poll() is None:
            seen |= {(run["status"], "Restore" in str(run["warnings"])) for run in show(results)}
            time.sleep(0.3)
    assert (a.wait(), b.wait()) == (0, 0), (tmp_path / "a").read_text()
    assert seen <= {("running", False), ("completed", False)}
    first, second = show(results)
    assert first["experiment"] != second["experiment"]
    assert losses(first) == losses(second)


def test_ctrl_c_saves_and_resume_finishes_and_refuses_a_change(tmp_path):
    file, results = tmp_path / "job.toml", tmp_path / "results"
    file.write_text('base = "smoke"\nmax_steps = 14\nmax_eval_examples = 25\n')
    arguments = ["--job", file, *stacks("ddp", "horovod"), "--repeat", 2, "--out", results]
    command, env = [BENCH, "run", *map(str, arguments)], os.environ | {"PYTHONPATH": FORKING}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=env) as process:
        ranks = training_ranks(results, "1-ddp-r1")
        process.stderr.close()  # as when the same Ctrl-C has ended `tee`
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not any(map(alive, ranks))
    stopped = show(results)
    assert [run["status"] for run in stopped] == ["interrupted"] * 2
    assert [checkpoints.steps(Path(run["path"])) for run in stopped] == [[stopped[0]["steps"]]] * 2
    assert compare(results, "--baseline", "ddp")["horovod"]["verdict"] == "invalid"

    file.write_text(file.read_text() + "learning_rate = 2e-3")
    assert f"learning_rate in {file}" in invoke("resume", results, code=2).stderr
    file.unlink()
    bench("resume", results)  # repeat 2 has not been started
    runs = show(results)
    assert [(run["label"], run["repeat"], run["status"], run["restarts"]) for run in runs] == [
        ("ddp", 1, "completed", 1),
        ("horovod", 1, "completed", 1),
        ("horovod", 2, "completed", 0),
        ("ddp", 2, "completed", 0),
    ]
    assert runs[0]["lost_seconds"] < runs[0]["train_seconds"]
    assert (losses(runs[0]), answers(runs[0])) == (losses(runs[3]), answers(runs[3]))
    found = compare(results, "--baseline", "ddp")["horovod"]
    assert (found["repeats"], found["parity"]) == (2, "identical")
    assert found["low"] < found["speed_ratio"] < found["high"]

    (record,) = results.glob("*/experiment.json")
    changed = re.sub(r'("data.train": ")[0-9a-f]{16}', r"\g<1>0", record.read_text())
    record.write_text(changed.replace('"torch": "', '"torch": "0.'))
    refusal = bench("resume", results, "--add-repeats", 1, code=2).stderr
    assert "torch of ddp, data.train of ddp" in refusal
