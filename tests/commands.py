"""Run the real command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from click.testing import CliRunner

from bench import load
from bench.cli import main
from tests.warm import WarmBench

ROOT = Path(__file__).parent.parent
BENCH = str(Path(sys.executable).with_name("bench"))
AFRESH = [BENCH]
"""The `program` of a test that is about starting: new interpreters for bench and each rank."""
FORKING = str(ROOT / "tests/forking")
"""On PYTHONPATH, it spares the ranks their imports where bench itself cannot be a fork."""
SHORT = ["--job", "smoke", "--set", "max_steps=6", "--set", "max_eval_examples=25"]


def stacks(*arms):
    return [word for arm in arms for word in ("--stack", arm)]


def bench(*arguments, code=0, env=None, cwd=None, program=None, prepare=None):
    """Runs the command to its end. Unless a `program` is named, it and its ranks are forks.

    The fork first calls `prepare`, a module's function, which may patch bench. With `code=None`,
    the caller checks the exit code.
    """
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, name) for name in ("stdout", "stderr")]
        with _started(arguments, env, cwd, program, *files, prepare) as process:
            found = process.wait(1800)
        done = subprocess.CompletedProcess(arguments, found, *(file.read_text() for file in files))
    assert code in (done.returncode, None), done.stdout + done.stderr
    return done


def invoke(*arguments, code=0):
    """The same in this process, which saves a second where nothing is launched."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def show(path):
    return json.loads(invoke("show", path, "--json").stdout)


def by_label(results):
    return {run["label"]: run for run in show(results)}


def losses(run):
    """Of each step that counts, over all ranks and restarts."""
    return load(run["path"], table="steps")["loss"].tolist()


def answers(run):
    return [Path(run["path"], name).read_text() for name in ("predictions.json", "null_odds.json")]


def compare(*arguments):
    """Each candidate's comparison. The exit code must fit the verdict."""
    result = CliRunner().invoke(
        main, ["compare", *map(str, arguments), "--json"], catch_exceptions=False
    )
    assert result.stdout, result.stderr
    answer = json.loads(result.stdout)
    codes = {"pass": 0, "regression": 1, "invalid": 1, "inconclusive": 3}
    assert result.exit_code == codes[answer["verdict"]]
    return {each["candidate"]: each for each in answer["comparisons"]}


def events(run, name, kind):
    lines = Path(run, "events", f"{name}.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def running(*arguments, log, env=None, program=None):
    log.write_text("")
    return _started(arguments, env, None, program, log, log)


@contextmanager
def _started(arguments, env, cwd, program, stdout, stderr, prepare=None):
    words, env = [*map(str, arguments)], os.environ | (env or {})
    with stdout.open("a") as out, stderr.open("a") as err:
        if program:
            command = [*map(str, program), *words]
            process = psutil.Popen(command, stdout=out, stderr=err, env=env, cwd=cwd)
        else:
            process = WarmBench(words, env, cwd, stdout, stderr, prepare)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def training_ranks(results, pattern):
    """Wait until the run whose folder matches has taken a step, and give its processes."""

    def folder():
        files = results.glob(f"*/{pattern}/events/rank-0.jsonl")
        return next((file.parent.parent for file in files if '"step"' in file.read_text()), None)

    run = wait_for(folder)
    return [psutil.Process(events(run, f"rank-{n}", "start")[0]["pid"]) for n in (0, 1)]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
