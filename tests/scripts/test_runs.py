"""Timed launches of scripts, and all that can go wrong in one."""

import re
import shlex
import subprocess
import sys

import psutil
import pytest

import bench as api
from bench.launch.program import Program
from bench.launch.protection import Protection
from bench.launch.script_run import ScriptLaunch, ScriptRun
from bench.wire.observed import ObserverConfig
from tests.commands import SHORT, alive, bench, by_label, compare, invoke, running, show, wait_for
from tests.scripts.variants import written

pytestmark = pytest.mark.slow


def arm(command, label, more=""):
    return ["--stack", f'script:run="{command}",label={label}{more}']


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    tiny = written(folder, "tiny", "bench")  # a user's module may have our name
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("print('their own sitecustomize')")
    (folder / "wrap.sh").write_text(f"{tiny} prints &\nwait\n")
    arms = arm("bash wrap.sh", "plain", f",env.PYTHONPATH={folder}/site")
    for does in ("evaluates", "compiles", "exits-abruptly", "crashes"):
        arms += arm(f"{tiny} {does}", does)
    done = bench("run", *arms, "--set=max_steps=24", "--repeat=1", cwd=folder, code=1)
    (folder / "output.txt").write_text(done.stderr + done.stdout)
    return folder


def test_a_script_is_ended_after_its_steps_and_counted(timed):
    run = by_label(timed / "results")["plain"]
    assert (run["status"], run["steps"], run["mode"]) == ("completed", 24, "lockstep")
    assert (run["workers"], run["global_batch"], run["precision"]) == (1, 4, "fp32")
    assert run["tokens_per_second"] is None
    assert 0 < run["samples_per_second"] < 4 / 0.01
    assert run["peak_host_memory_bytes"] > 10**8
    assert api.load(run["path"], table="steps")["samples"].tolist() == [4] * 24
    assert "Held back" not in (timed / "output.txt").read_text()


def test_an_observed_script_has_the_losses_of_an_unobserved_one(timed):
    (log,) = timed.glob("results/*/1-plain-r1/logs/output.log")
    assert "their own sitecustomize" in log.read_text()
    observed = re.findall("loss (.*)", log.read_text())
    alone = subprocess.check_output([sys.executable, "bench.py", "prints", "short"], cwd=timed)
    assert observed[:20] == re.findall("loss (.*)", alone.decode())
    recorded = api.load(log.parent.parent, table="steps")["loss"].tolist()
    assert recorded == [float.fromhex(each) for each in observed]


def test_a_compiled_script_is_timed_with_its_graph_whole(timed):
    assert by_label(timed / "results")["compiles"]["steps"] == 24
    assert compare(timed / "results", "--baseline", "plain")["compiles"]["parity"] == "identical"


def test_evaluation_is_reported_apart_from_training(timed):
    run = by_label(timed / "results")["evaluates"]
    assert run["phase_seconds"]["evaluation"] >= 4 * 0.3
    assert run["untimed_steps"] == 6 + 3  # the warm-up, and steps 11, 16 and 21
    assert sum(run["phase_seconds"].values()) == pytest.approx(run["wall_seconds"], rel=0.02)
    assert compare(timed / "results", "--baseline", "plain")["evaluates"]["parity"] == "identical"


def test_a_script_that_ends_or_crashes_early_is_said_to(timed, tmp_path):
    runs = by_label(timed / "results")
    assert (runs["exits-abruptly"]["status"], runs["exits-abruptly"]["steps"]) == ("completed", 10)
    assert "ended by itself after 10 of the 24 steps" in runs["exits-abruptly"]["warnings"][-1]
    assert "the script crashed with exit code 1." in runs["crashes"]["error"]
    assert runs["crashes"]["error"].endswith("ValueError: the gasket blew")
    invoke("report", timed / "results", "--out", tmp_path)
    top = (tmp_path / "report.md").read_text().splitlines()[2]
    assert top.startswith("> Cause (samples): exits-abruptly ends after 10 steps, while plain")


def test_a_script_that_takes_no_step_is_told_how_far_it_came(tmp_path):
    tiny, python = written(tmp_path, "tiny", "tiny"), shlex.quote(sys.executable)
    arms = arm(f"{python} -c 'print(42)'", "no-torch") + arm("true", "no-python")
    arms += arm(f"{tiny} never-steps short", "no-step")
    arms += arm(tiny.replace(" ", " -E ", 1), "isolated")
    bench("run", *arms, "--set=max_steps=9", cwd=tmp_path, code=1)
    errors = {label: run["error"] for label, run in by_label(tmp_path / "results").items()}
    assert "it never imported torch" in errors["no-torch"]
    assert errors["no-torch"].endswith("\n42")
    assert "it starts no Python" in errors["no-python"]
    assert "it computed gradients, but never called" in errors["no-step"]
    assert "observer did not reach its Python" in errors["isolated"]


def test_a_hang_is_named_with_its_line(tmp_path, monkeypatch):
    program = Program([*shlex.split(written(tmp_path, "tiny", "tiny")), "hangs"], tmp_path, {})
    config = ObserverConfig(str(tmp_path))
    launch = ScriptLaunch("tiny", program, config, {}, 9, 1, None, Protection(), print)
    run = ScriptRun(launch, tmp_path, None, lockstep=False)
    try:
        run.start(lambda: None)
        monkeypatch.setattr(run, "_hang_seconds", 2)  # so short a limit would not outlast start-up
        run.train(8, lambda: None)
    finally:
        run.end("interrupted")
    assert (run.status, run.cause) == ("failed", "hang")
    assert re.search(r'rank 0 hung.*\n  File ".*tiny.py", line \d+', run.error)


def test_in_a_writable_folder_checkpoints_are_whole_and_a_resume_is_noticed(tmp_path, monkeypatch):
    command, out = written(tmp_path, "tiny", "tiny") + " saves resumes", tmp_path / "out"
    monkeypatch.chdir(tmp_path)
    limit = {"max_steps": 7}
    first, second = show(api.run(scripts=command, settings=limit, repeat=2, writable="out"))
    assert {file.read_text() for file in out.glob("slow-*")} == {"begun\nwhole\n"}
    assert first["checkpoint_seconds"] > 0
    assert f"read {out}/last.pt, which an earlier launch wrote" in " ".join(second["warnings"])


def test_two_scripts_that_meet_on_one_port_take_turns_and_get_a_projection(tmp_path):
    schedule = "__import__('functools').partial(lambda step, num_training_steps: 1, "
    changes = [('f"file://{meeting}"', '"tcp://127.0.0.1:29617"')]
    changes += [("lambda step: min(1, step / 8)", f"{schedule}num_training_steps=10**6)")]
    command = written(tmp_path, "text", "twin", changes)
    twice = ["--script", command] * 2
    done = bench("run", *twice, "--set=max_steps=8", "--repeat=1", cwd=tmp_path)
    assert "Projection: twin.py#2 would train the full job's 1,000,000 steps" in done.stdout
    assert compare(tmp_path / "results", "--baseline", "twin.py")["twin.py#2"]["speed_ratio"] > 0


def test_a_script_and_a_runner_get_a_ratio_and_what_differs_outright(tmp_path):
    arms = "--stack", "ddp", "--script", written(tmp_path, "tiny", "tiny")
    bench("run", *arms, *SHORT, "--repeat=1", "--out", tmp_path)
    found = compare(tmp_path, "--baseline", "ddp")["tiny.py"]
    assert found["speed_ratio"] > 0
    assert found["causes"][0]["text"].startswith("tiny.py's model has 81 values and ddp's has")


def test_no_process_outlives_bench_after_kill_9(tmp_path):
    command = written(tmp_path, "tiny", "tiny") + " daemon"
    words = "run", *arm(command, "x", f",cwd={tmp_path}"), "--out", tmp_path, "--allow=writes"
    with running(*words, log=tmp_path / "log") as process:
        wait_for(lambda: list(tmp_path.glob("*/1-x-r1/events/host-0.jsonl")))
        family = psutil.Process(process.pid).children(recursive=True)
        family.append(psutil.Process(int((tmp_path / "daemon.pid").read_text())))
        process.kill()
        wait_for(lambda: not any(map(alive, family)), 20)
    said = (tmp_path / "log").read_text()
    assert re.search(r"bench will time [36] repeats of up to \d+ steps", said)


def test_a_fault_of_the_observer_is_reported_as_ours(tmp_path):
    sabotage = [("does = ", "torch.Tensor.sign = None\ndoes = ")]  # only sketches call it
    done = bench("check", "--script", written(tmp_path, "tiny", "tiny", sabotage), code=3)
    assert "bench's observer had an error of its own" in done.stderr
