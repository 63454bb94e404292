"""Real ranks taking turns."""

import ipaddress
import json
import math
import os
import time
from pathlib import Path

import psutil
import pytest

from bench.planning import budget, memory
from tests.commands import (
    AFRESH,
    SHORT,
    bench,
    compare,
    events,
    running,
    show,
    stacks,
    training_ranks,
    wait_for,
)

pytestmark = pytest.mark.slow
PAUSE = 33


@pytest.fixture(scope="module")
def watched(tmp_path_factory, plugins):
    """Horovod and DDP beside an arm whose fourth step outlasts Horovod's default timeout."""
    results = tmp_path_factory.mktemp("results")
    arms = stacks("horovod", "ddp", f"troubled:seconds={PAUSE},label=sleeper")
    arguments = ["run", *SHORT, *arms, "--repeat", 1, "--out", results]
    with running(*arguments, log=results / "log", env=plugins, program=AFRESH) as process:
        idle = training_ranks(results, "1-horovod-r1") + training_ranks(results, "2-ddp-r1")
        (sleeper,) = results.glob("*/3-sleeper-r1")
        wait_for(
            lambda: (
                len(events(sleeper, "host-0", "sample"))
                and events(sleeper, "host-0", "sample")[-1]["t"]
                > events(sleeper, "launcher", "phase")[-1]["t"] + 10
            )
        )
        before = [rank.cpu_times() for rank in idle]
        time.sleep(2)
        seen = {
            "results": results,
            "states": {rank.status() for rank in idle},
            "used_cpu": before != [rank.cpu_times() for rank in idle],
            "cores": [
                {core for thread in rank.threads() for core in os.sched_getaffinity(thread.id)}
                for rank in idle
            ],
            "variables": [rank.environ() for rank in idle],
            "sockets": [
                c for p in (process, *process.children(recursive=True)) for c in p.net_connections()
            ],
        }
        assert process.wait(300) == 0, (results / "log").read_text()
    return seen


def test_idle_arms_are_truly_stopped(watched):
    assert watched["states"] == {psutil.STATUS_STOPPED}
    assert not watched["used_cpu"]


def test_a_local_run_listens_on_loopback_only(watched):
    assert sum(socket.status == psutil.CONN_LISTEN for socket in watched["sockets"]) >= 4
    assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in watched["sockets"])


def test_controls_are_alike_for_all_arms_and_recorded(watched):
    records = [
        json.loads(Path(run["path"], "run.json").read_text()) for run in show(watched["results"])
    ]
    controls = records[0]["controls"]
    assert all(record["controls"] == controls for record in records)
    assert watched["cores"] == [set(cores) for cores in controls["pinned_cores"]] * 2
    assert {"MALLOC_MMAP_MAX_", "PYTHONHASHSEED", "OMP_NUM_THREADS"} <= controls["variables"].keys()
    assert all(
        controls["variables"].items() <= variables.items() for variables in watched["variables"]
    )


def test_horovod_survives_a_long_pause_and_no_clock_counts_it(watched):
    horovod, ddp, sleeper = show(watched["results"])
    assert sleeper["train_seconds"] > PAUSE
    for run in (horovod, ddp):
        assert run["status"] == "completed"
        assert max(pause["seconds"] for pause in events(run["path"], "launcher", "pause")) > PAUSE
        assert run["train_seconds"] < run["wall_seconds"] < sleeper["wall_seconds"]
        assert run["train_seconds"] < PAUSE


def leave_one_gibibyte():
    memory.available_memory_bytes = lambda: 2**30


def test_arms_too_large_to_fit_together_run_in_sequence_with_the_same_losses(watched, tmp_path):
    arguments = [*SHORT, *stacks("horovod", "ddp"), "--repeat", 1, "--out", tmp_path]
    result = bench("run", *arguments, prepare=leave_one_gibibyte)
    assert "repeats are sequential, not in lockstep" in result.stdout
    for sequential, lockstep in zip(show(tmp_path), show(watched["results"]), strict=False):
        assert (sequential["mode"], lockstep["mode"]) == ("sequential", "lockstep")
        for rank in ("rank-0", "rank-1"):
            a, b = (
                [step["loss"] for step in events(run["path"], rank, "step")]
                for run in (sequential, lockstep)
            )
            assert len(a) == 6
            assert a == b


def fit_eight_steps():
    fits = budget.Cost.steps_within
    budget.Cost.steps_within = lambda *given: min(8, fits(*given))


def test_a_budget_shortens_the_job_but_keeps_its_schedule(tmp_path):
    job = ["--set", "max_steps=100000", "--set", "eval_every=2", "--budget", "10m", "--repeat", 2]
    done = bench("run", "--stack", "ddp", *job, "--out", tmp_path, prepare=fit_eight_steps)
    assert [run["steps"] for run in show(tmp_path)] == [8, 8]
    assert "would train the full job's 100,000 steps in" in done.stdout
    assert "8 of 100,000 steps" in done.stdout
    assert [[each["step"] for each in run["evaluations"]] for run in show(tmp_path)] == [[8], []]
    for run in show(tmp_path):
        assert (run["status"], run["shortened"]) == ("completed", True)
        assert events(run["path"], "rank-0", "step")[1]["learning_rate"] == pytest.approx(
            1e-3 / 20_000
        )
        assert run["projected_train_seconds"] == pytest.approx(
            100_000 * 48 / run["samples_per_second"], rel=0.01
        )


def plan_too_hopefully():
    budget.scored_steps = lambda *_: None


@pytest.mark.parametrize(
    "mode", [pytest.param("sequential", marks=pytest.mark.thorough), "lockstep"]
)
def test_runs_that_the_deadline_cuts_stop_at_one_step_and_are_scored(tmp_path, mode):
    arguments = [*stacks("ddp", "ddp:label=twin"), "--budget", "1s", "--mode", mode]
    arguments.append("--set=max_eval_examples=25")
    bench("run", *arguments, "--workers", 1, "--out", tmp_path, prepare=plan_too_hopefully)
    first, second = show(tmp_path)
    assert first["quality"]["f1"] == second["quality"]["f1"]
    for run in (first, second):
        assert (run["status"], run["steps"], run["shortened"]) == ("completed", 6, True)
        assert run["projected_train_seconds"] > run["train_seconds"]


def test_calibrate_finds_a_known_delay(tmp_path):
    done = bench(
        "calibrate",
        "--set",
        "max_steps=8",
        "--repeat",
        2,
        "--delay",
        3,
        "--json",
        "--out",
        tmp_path,
    )
    found = json.loads(done.stdout)
    # The truth is 1 and 0.25. Turns cancel the machine's drift, and a factor of 2 is to spare.
    twin, slowed = (each["speed_ratio"] for each in found["comparisons"])
    assert slowed < 0.5 < twin
    assert (found["repeats"], found["smallest_change"] > found["launch_spread"] > 0) == (2, True)
    assert compare(tmp_path, "--baseline", "baseline")["slowed"]["differences"] == [
        "added_delay: 0.0 against 3.0"
    ]
    runs = show(tmp_path)
    assert [run["label"] for run in runs] == [
        "baseline",
        "twin",
        "slowed",
        "slowed",
        "twin",
        "baseline",
    ]
    # A step waits 3 times its work, or less if the wait before shows that it was suddenly slow.
    due = math.inf
    for step in events(runs[2]["path"], "rank-0", "step"):
        work = step["forward_backward_seconds"] + step["optimizer_seconds"]
        due = 3 * min(work, (work + due) / 4)
        assert step["other_seconds"] > 0.99 * due
