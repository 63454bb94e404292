"""Import logs, and check what a real Trainer's give."""

import json
import subprocess
import tempfile
from pathlib import Path

import pandas
import pytest

from tests.commands import ROOT, invoke

TRAINER_SCRIPT = ROOT / "tests/trainer_script.py"
# Each way's steps, and those that its launch took.
WAYS = {"whole": (40, 40), "stopped": (20, 20), "resumed": (40, 10), "resumed-verbose": (40, 10)}


def imported(*arguments):
    with tempfile.TemporaryDirectory() as out:
        return json.loads(invoke("import", *arguments, "--out", out, "--json").stdout)


def from_text(text, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "log")
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return imported(file, *arguments)


def figures(runs):
    """All but what names a run's place."""
    named = ("id", "path", "created", "experiment", "log_file")
    return [{key: value for key, value in run.items() if key not in named} for run in runs]


def check_real_trainer_logs(python, folder, logging_options=("tokens",)):
    ways = WAYS | dict.fromkeys(logging_options, (40, 40))
    subprocess.run([python, TRAINER_SCRIPT, folder, *ways], check=True, capture_output=True)
    for way, (steps, taken) in ways.items():
        history = json.loads((folder / way / "trainer_state.json").read_text())["log_history"]
        evaluating = sum(
            e.get("eval_runtime", 0) for e in history if e["step"] > steps - taken or steps == taken
        )
        seconds = history[-1]["train_runtime"] - evaluating
        for source in (folder / way, folder / way / "trainer_state.json", folder / f"{way}.log"):
            (run,) = imported(source)
            facts = run["status"], run["steps"], run["job_steps"], run["restarts"] or 0
            assert facts == ("completed", steps, 40, int(taken < steps)), source
            assert (run["global_batch"], run["quality"]["eval_accuracy"]) == (8, 0.625), source
            assert run["samples_per_second"] == pytest.approx(8 * taken / seconds, 2e-3), source
            whole = pytest.approx(seconds, 2e-3) if taken == steps else None
            assert run["train_seconds"] == whole, source
        pandas.DataFrame(history).to_csv(table := folder / f"{way}.csv")
        for source in (table, *(folder / way).glob("runs/*")):
            (run,) = imported(source)
            assert run["steps"] == steps, source
            assert run["samples_per_second"] == pytest.approx(8 * taken / seconds, 2e-3), source
    (run,) = imported(folder / "whole/checkpoint-30")
    assert (run["status"], run["steps"], run["samples_per_second"]) == ("interrupted", 30, None)
