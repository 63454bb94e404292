"""Tests each format's pitfalls, tables, facts given by the user, limits, and hostile text."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.importers import cleaning, protocol
from tests.commands import ROOT, bench, invoke, show
from tests.logs import from_text, imported

TABLE = "step,elapsed_seconds,loss,samples\n1000,500.5,2.25,8\n2000,1001,1.5,8\n4000,2002,0.75,8\n"


def refused(tmp_path, text, *arguments):
    (tmp_path / "log").write_text(text)
    message = invoke("import", tmp_path / "log", *arguments, "--out", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()
    return message.stderr


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (TABLE, []),
        (f"{TABLE}Total,3503.5,4.5,24\n", []),
        (f"```csv\n{TABLE}```\n", []),
        (TABLE.replace(",", ";").replace(".", ","), []),
        (TABLE.replace(",", "\t").rstrip(), []),
        ("My run\n\n" + TABLE + ",,,\n4100,2", []),
        (
            "Step;Time (s);Loss;Samples\n"
            "1.000;500,5;2,25;8\n2.000;1.001,0;1,5;8\n4.000;2.002;0,75;8\n",
            [],
        ),
        (
            'step,time,loss,samples\n"1,000",0:08:20.5,NaN,8000\n"2,000",16:41,1.5,16000\n'
            '"4,000",33:22,0.75,32000\n',
            [],
        ),
        (
            "| step | step_time | loss |\n|---|---|---|\n"
            "| 1000 | 0.5005 | 2 |\n| 4000 | 0.5005 | 0.75 |\n",
            ["--set", "global_batch=8"],
        ),
        (
            "n,t,l,b\n1000,500.5,2,8\n4000,1501.5,0.75,8\n",
            [
                "--column",
                "step=n",
                "--column",
                "interval_seconds=t",
                "--column",
                "loss=l",
                "--column",
                "samples=b",
            ],
        ),
    ],
)
def test_tables_of_one_run(text, arguments):
    (run,) = from_text(text, *arguments)
    found = [run[key] for key in ("steps", "train_seconds", "samples_per_second", "final_loss")]
    assert found == pytest.approx([4000, 2002, 32000 / 2002, 0.75])


def test_a_table_counted_from_zero_and_one_with_a_restart():
    (run,) = from_text("step,time,loss\n0,2,9\n1,1,8\n2,1,7\n", "--set", "global_batch=4")
    assert (run["steps"], run["train_seconds"], run["samples_per_second"]) == (3, 4, 3)
    rows = [(10, "23:00"), (20, "23:10"), (10, "23:50"), (20, "23:51"), (30, "23:52")]
    text = "step,timestamp,samples\n" + "".join(f"{n},2026-01-01T{t},6\n" for n, t in rows)
    abandoned, run = from_text(text)
    assert (abandoned["status"], run["restarts"]) == ("interrupted", 1)
    assert (run["samples_per_second"], run["train_seconds"]) == (1, None)


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("Dear all,\nit trained.\n", [], "MLPerf :::MLLOG"),
        ("", [], "holds no training log"),
        ("[" * 10**6 + '{"a":' * 10**5, [], "holds no training log"),
        ("step,time\n50,9\n100,8\n150,9\n", [], "--column elapsed_seconds=time"),
        ("step\tloss\n1\t1,234\n", [], "decimal mark or a thousands mark"),
        ("step,loss\n1,0.5\n2,oops\n3,0.4\n", [], "Line 3 has 'oops' under 'loss'"),
        ("step,loss\n1,0,5\n", [], "Line 2 has 3 cells"),
        (TABLE, ["--column", "loss=los"], "Did you mean 'loss'?"),
        (TABLE, ["--column", "speed=loss"], "unknown role"),
        (TABLE, ["--set", "workers=many"], "a whole number above 0"),
        (TABLE, ["--set", "worker=4"], "Did you mean 'workers'?"),
    ],
    ids=range(11),
)
def test_what_is_unknown_or_ambiguous_is_named_and_nothing_is_written(
    tmp_path, text, arguments, words
):
    assert words in refused(tmp_path, text, *arguments)


def test_one_bad_file_keeps_the_good_ones_from_being_written(tmp_path):
    (tmp_path / "good").write_text(TABLE)
    assert "no training log" in refused(tmp_path, "?", tmp_path / "good")


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_LINE_LENGTH", 2**20)
    assert "a line of more than 1 Mi" in refused(tmp_path, "x" * 2**22)
    monkeypatch.setattr(protocol, "MAX_LAUNCHES", 3)
    rows = "".join(f"1,{n}\n2,{n}\n" for n in range(9))
    assert "more than 3 launches" in refused(tmp_path, "step,loss\n" + rows)


@given(st.integers(1, 9000))
def test_a_long_series_is_thinned_evenly_and_keeps_its_ends(count):
    series = protocol.Series()
    for step in range(count):
        series.add(step, -step)
    assert (series.x[0], series.x[-1], series.y[-1]) == (0, count - 1, 1 - count)
    assert min(count, 1024) <= len(series) <= 2048
    assert len({b - a for a, b in zip(series.x[:-2], series.x[1:-1], strict=True)}) <= 1


def test_the_users_word_fills_in_a_run_that_is_there_already(tmp_path):
    (tmp_path / "log").write_text("step,elapsed\n10,5\n")
    results = tmp_path / "results"
    assert "--set global_batch=N" in invoke("import", tmp_path / "log", "--out", results).stdout
    invoke("import", tmp_path / "log", "--out", results, "--set", "global_batch=6")
    invoke("import", tmp_path / "log", "--out", results, "--set", "label=mine")
    (run,) = show(results)
    assert (run["label"], run["samples_per_second"], run["workers"]) == ("mine", 12, None)
    assert "global_batch=6 is the user's word, not the log's." in run["warnings"]


def test_time_only_stamps_cross_midnight():
    lines = [
        "23:58:00 Namespace(accumulate=2, batch_size=4, epochs=1, log_interval=50)",
        "23:59:00 Start Training",
        "23:59:50 Epoch: 0, Batch: 99/900, Loss=5.5, lr=0.1 Time cost=50 Thoughput=8 samples/s",
        "00:00:40 Epoch: 0, Batch: 199/900, Loss=nan, lr=0.1 Time cost=50 Thoughput=8 samples/s",
    ]
    (run,) = from_text("".join(f"INFO:gluonnlp:{line}\n" for line in lines))
    assert (run["status"], run["steps"], run["final_loss"]) == ("interrupted", 100, None)
    assert (run["train_seconds"], run["wall_seconds"], run["samples_per_second"]) == (100, 160, 8)


def test_a_rate_that_counts_steps_is_not_taken_for_samples():
    """transformers before 4.7 logged steps per second as samples per second."""
    summary = {"step": 500, "train_runtime": 100.0, "train_samples_per_second": 5.0}
    (run,) = from_text(json.dumps({"global_step": 500, "log_history": [summary], "max_steps": 500}))
    assert (run["samples_per_second"], run["logged_rate_unit"]) == (None, "steps/s")


def test_hostile_text_stays_text_and_chooses_no_path(tmp_path):
    nasty = "=1+1 <b>$x^$ ../../up|[a](b)"
    (tmp_path / "log").write_text(f"step,elapsed,samples,{nasty} acc\n1,1,8,0.5\n2,2,8,0.6\n")
    (tmp_path / "other").write_text(TABLE)
    results, report = tmp_path / "a/b/results", tmp_path / "report"
    for file, label in ("log", nasty), ("other", "plain"):
        given = ["--set", f"label={label}", "--set", f"job={nasty}"]
        invoke("import", tmp_path / file, *given, "--out", results)
    assert {path.parents[2] for path in tmp_path.rglob("run.json")} == {results}
    invoke("report", results, "--out", report)
    assert "<b>" not in (report / "index.html").read_text() + (report / "report.md").read_text()
    with (report / "summary.csv").open() as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]
    for chart in ("speed-quality", "scores"):
        assert ElementTree.parse(report / f"{chart}.svg").find(".//b") is None


def test_the_manuals_importer_works_as_a_plugin(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/import.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[bench.importers]\nmine = mine:Mine\n")
    (tmp_path / "log").write_text("done: 30 steps in 10 s\n")
    arguments = ["import", "log", "--set", "global_batch=4", "--json"]
    (run,) = json.loads(bench(*arguments, cwd=tmp_path, env={"PYTHONPATH": "."}).stdout)
    assert (run["log_format"], run["samples_per_second"]) == ("my trainer", 12)


def test_steps_that_start_again_each_epoch_and_clocks_of_the_day():
    rows = [(epoch, step) for epoch in range(3) for step in (10, 20)]
    text = "epoch,step,elapsed\n" + "".join(f"{e},{s},{20 * e + s}\n" for e, s in rows)
    (run,) = from_text(text)
    assert (run["steps"], run["train_seconds"]) == (60, 60)
    for first, second in ("23:59:50", "00:00:10"), (1700000000000, 1700000020000):
        (run,) = from_text(f"step,timestamp,samples\n10,{first},4\n20,{second},4\n")
        assert run["samples_per_second"] == 2


def mllog(*events):
    fields = ("time_ms", "key", "value", "metadata")
    return "".join(f":::MLLOG {json.dumps(dict(zip(fields, e, strict=False)))}\n" for e in events)


@pytest.mark.parametrize(("benchmark", "speed"), [("unet3d", 3000 * 168 / 80), ("gpt3", None)])
def test_mlperf_with_a_crash_evaluations_and_its_own_kind_of_epoch(benchmark, speed):
    facts = {"submission_benchmark": benchmark, "global_batch_size": 56, "train_samples": 168}
    crashed, run = from_text(
        mllog(
            (0, "run_start"),
            (900_000, "init_start"),
            *((900_000, key, value) for key, value in facts.items()),
            (1_000_000, "run_start"),
            (1_080_000, "eval_start"),
            (1_100_000, "eval_stop"),
            (1_100_000, "eval_accuracy", 0.9, {"epoch_num": 3000}),
            (1_100_000, "run_stop", None, {"status": "success"}),
        )
        + "{'global_steps': 695, 'eval_loss': 1.7}\n"
    )
    assert (crashed["status"], run["wall_seconds"], run["train_seconds"]) == (
        "interrupted",
        100,
        80,
    )
    assert run["samples_per_second"] == speed


@pytest.mark.parametrize("resumed_at", [0, 4000])
def test_a_resume_is_found_among_thousands_of_losses(resumed_at):
    """transformers 4 logs rates for the planned steps, and this launch's loss over all steps."""
    history = [{"step": n, "loss": 1 + 50 / n + n % 2} for n in range(1, 5001)]
    mean = sum(entry["loss"] for entry in history[resumed_at:]) / 5000
    rates = {"train_samples_per_second": 400, "train_steps_per_second": 50}
    history.append({"step": 5000, "train_runtime": 100, "train_loss": mean, **rates})
    (run,) = from_text(json.dumps({"global_step": 5000, "log_history": history, "max_steps": 5000}))
    assert run["samples_per_second"] == pytest.approx(8 * (5000 - resumed_at) / 100, 0.005)


def test_a_checkpoints_state_and_the_final_results_are_one_whole_run(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    history = [{"step": 500, "epoch": 2.0, "loss": 1}]
    state = {"global_step": 500, "log_history": history, "max_steps": 750}
    (tmp_path / "checkpoint-500/trainer_state.json").write_text(json.dumps(state))
    rates = {"train_samples_per_second": 60, "train_steps_per_second": 7.5}
    files = [tmp_path / name for name in ("train_results.json", "all_results.json")]
    for file in files:
        file.write_text(json.dumps({"epoch": 3.0, "train_runtime": 100, **rates}))
    for paths in [tmp_path], files:
        (run,) = imported(*paths)
        assert (run["status"], run["steps"], run["samples_per_second"]) == ("completed", 750, 60)


def test_a_relaunch_with_another_batch_and_no_header():
    def launch(total, steps):
        return "".join(
            f" 1%|#| {n}/{total} [00:{n:02}<00:09, 1.00it/s]\n"
            + (f"{{'loss': 1.0, 'epoch': {n / total}}}\n" if n else "")
            for n in range(0, steps + 1, 10)
        )

    runs = from_text(launch(40, 30) + launch(50, 50))
    found = [(run["status"], run["steps"], run["train_seconds"]) for run in runs]
    assert found == [("interrupted", 30, 30), ("completed", 50, 50)]


def test_the_last_of_all_checkpoints_is_scored():
    (run,) = from_text("Results: {'exact_900': 7, 'f1_900': 8, 'exact_80': 1, 'f1_80': 2}")
    assert run["quality"] == {"exact": 7, "f1": 8}


def test_a_state_that_another_tool_has_rewritten():
    (run,) = from_text('{"log_history": [{"step": 5}], "global_step": 8.0, "max_steps": "8"}')
    assert (run["status"], run["steps"]) == ("completed", 8)


def test_a_logged_run_keeps_its_positional_order_and_its_digest():
    run = protocol.LoggedRun("stack", "job", "completed", 2, 16, None, None, 30)
    assert (run.status, run.workers, run.global_batch, run.steps) == ("completed", 2, 16, 30)
    run.log_loss(30, 0.5)
    run.score(30, {"f1": 80.0})
    assert run.digest() == "b409eb19baa6645a"  # it names the run's folder
