"""Real ranks that die, and a bench that is interrupted or killed."""

import signal

import psutil
import pytest

from tests.commands import (
    SHORT,
    alive,
    bench,
    compare,
    running,
    show,
    stacks,
    training_ranks,
    wait_for,
)

pytestmark = pytest.mark.slow
LONG = ["--job", "smoke", "--set", "max_steps=100000", "--repeat", 1]


def test_a_failing_rank_fails_its_run_with_its_error_and_the_others_go_on(tmp_path, plugins):
    arms = stacks(
        "troubled:trouble=raise,label=a",
        "troubled:trouble=nan,label=b",
        "troubled:trouble=raise,at_step=1,label=c",
        "ddp",
    )
    done = bench("run", *SHORT, *arms, "--repeat", 1, "--out", tmp_path, env=plugins, code=1)
    runs = {run["label"]: run for run in show(tmp_path)}
    assert [runs[label]["status"] for label in "abc"] == ["failed"] * 3
    assert runs["a"]["error"].startswith("rank 1: ValueError: the gasket blew")
    assert "at step 4 the loss is" in runs["b"]["error"]
    assert runs["c"]["error"].startswith("in the parity probe, rank 1: ValueError")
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
    assert run["status"] == "failed"
    assert run["error"].startswith("rank 1 was killed by signal 9")
    assert not alive(first)


def test_killing_bench_leaves_no_process_not_even_a_stopped_one_or_a_grandchild(tmp_path, plugins):
    arms = stacks("horovod", "troubled:trouble=child")
    with running(
        "run", *LONG, *arms, "--out", tmp_path, log=tmp_path / "log", env=plugins
    ) as process:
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


def test_ctrl_c_interrupts_and_resume_finishes_and_extends(tmp_path):
    job = [*SHORT, "--set", "max_steps=20", "--repeat", 1]
    with running(
        "run", *job, *stacks("ddp", "horovod"), "--out", tmp_path, log=tmp_path / "log"
    ) as process:
        ranks = training_ranks(tmp_path, "1-ddp-r1")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert not any(map(alive, ranks))
    assert "bench resume" in (tmp_path / "log").read_text()
    assert [run["status"] for run in show(tmp_path)] == ["interrupted"] * 2
    assert compare(tmp_path, "--baseline", "ddp")["horovod"]["verdict"] == "invalid"

    bench("resume", tmp_path, "--add-repeats", 1)
    runs = [(run["label"], run["repeat"], run["status"]) for run in show(tmp_path)[2:]]
    assert runs == [
        (label, repeat, "completed")
        for label, repeat in [("ddp", 1), ("horovod", 1), ("horovod", 2), ("ddp", 2)]
    ]
    found = compare(tmp_path, "--baseline", "ddp")["horovod"]
    assert (found["repeats"], found["parity"]) == (2, "identical")
    assert found["low"] < found["speed_ratio"] < found["high"]

    (record,) = tmp_path.glob("*/experiment.json")
    record.write_text(record.read_text().replace('"torch": "', '"torch": "0.'))
    assert "torch of ddp" in bench("resume", tmp_path, "--add-repeats", 1, code=2).stderr
