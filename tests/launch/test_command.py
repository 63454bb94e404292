"""A user's own command as an arm."""

import sys

import psutil
import pytest

from tests.commands import SHORT, alive, bench, compare, invoke, running, show, stacks, wait_for
from tests.logs import TRAINER_SCRIPT

pytestmark = pytest.mark.slow


def test_a_plain_trainer_script_beside_a_stack(tmp_path):
    own = f'command:run="{sys.executable} {TRAINER_SCRIPT} {tmp_path} whole",label=mine,workers=1'
    done = bench("run", *SHORT, *stacks(own, "ddp"), "--repeat", 1, "--out", tmp_path / "results")
    mine, ddp = show(tmp_path / "results")
    assert (mine["status"], mine["steps"], mine["global_batch"]) == ("completed", 40, 8)
    assert mine["samples_per_second"] == pytest.approx(320 / mine["train_seconds"])
    assert 40 * 0.02 < mine["train_seconds"] < mine["wall_seconds"]
    assert mine["peak_host_memory_bytes"] > 10**8
    assert (mine["source"], ddp["mode"]) == ("measured", "sequential")
    assert "Parity of mine against ddp: unknown" in done.stdout
    assert compare(tmp_path / "results", "--baseline", "ddp")["mine"]["verdict"] == "inconclusive"
    invoke("report", tmp_path / "results", "--out", tmp_path)
    assert (tmp_path / "memory.png").exists()


def test_commands_that_fail_or_log_nothing_cost_only_themselves(tmp_path):
    (tmp_path / "steps").write_text("step,spent\n10,5\n")
    arms = stacks(
        "command:run=false,label=fails",
        "command:run=true,label=silent",
        'command:run="cp steps copy",log=copy,global_batch=6,label=good,'
        "column.elapsed_seconds=spent",
    )
    bench("run", *arms, code=1, cwd=tmp_path, env={"CUDA_LAUNCH_BLOCKING": "1"})
    bench("resume", tmp_path / "results", "--add-repeats", 1, code=1)
    runs = show(tmp_path / "results")
    assert [run["label"] for run in runs] == ["fails", "silent", "good", "good", "silent", "fails"]
    assert "exited with code 1" in runs[0]["error"]
    assert runs[1]["status"] == "completed"
    assert runs[1]["wall_seconds"] > 0
    assert runs[1]["samples_per_second"] is None
    assert all(fix in " ".join(runs[1]["warnings"]) for fix in ("--script", "log=PATH"))
    assert [run["samples_per_second"] for run in runs[2:4]] == [12, 12]
    assert "CUDA_LAUNCH_BLOCKING=1 is set" in " ".join(runs[2]["warnings"])


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_program_that_was_killed_counts_once_it_is_resumed_and_keeps_a_warning(tmp_path, signal):
    (tmp_path / "steps").write_text("step,elapsed_seconds\n10,1\n")
    (tmp_path / "once.sh").write_text(f"mkdir killed && kill -{signal} $$; cp steps copy")
    bench("run", "--stack=command:run=sh once.sh,log=copy,global_batch=6", cwd=tmp_path, code=1)
    printed = " ".join(bench("resume", tmp_path / "results").stdout.split())
    assert "1 of 1" in printed and "after a failure" in printed


def test_a_commands_own_lines_are_read_by_a_pattern(tmp_path):
    pattern = r"pattern='it (?P<step>\d+) at (?P<elapsed_seconds>\d+)'"
    bench("run", f"--stack=command:run=echo it 10 at 5,global_batch=6,{pattern}", cwd=tmp_path)
    (run,) = show(tmp_path / "results")
    assert run["samples_per_second"] == 12
    assert "covers 5.0 s of training, but the command ran for only" in " ".join(run["warnings"])


def test_no_descendant_outlives_bench_even_in_a_session_of_its_own(tmp_path):
    arm = """command:run="bash -c 'setsid sleep 600 & sleep 600'\""""
    with running("run", "--stack", arm, "--out", tmp_path, log=tmp_path / "log") as process:
        samples = wait_for(lambda: list(tmp_path.glob("*/*/events/host-0.jsonl")))[0]
        wait_for(lambda: samples.read_text().count("\n") > 2)
        family = psutil.Process(process.pid).children(recursive=True)
        assert [each.name() for each in family].count("sleep") == 2
    wait_for(lambda: not any(map(alive, family)), 10)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["command"], "say what to run"),
        (["command:run=no-such-program"], "is not a program"),
        (["command:run=true,epochs=2"], "takes no key 'epochs'"),
        (["command:run=true", "--budget", "5m"], "cannot pace or shorten a command"),
    ],
)
def test_what_cannot_run_is_refused(arguments, words):
    assert words in invoke("run", "--stack", *arguments, code=2).stderr
