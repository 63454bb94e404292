"""Results as pandas, Parquet and TensorBoard read them."""

import subprocess
import sys

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import bench
from tests.commands import invoke, show
from tests.made_up import write_run
from tests.store.test_stored_results import VERSION_1


def test_tensorboards_own_reader_loads_the_export(tmp_path):
    for _ in range(2):  # a second export replaces the first
        invoke("export", VERSION_1, "--format", "tensorboard", "--out", tmp_path)
    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    runs = show(VERSION_1)
    assert sorted(reader.Runs()) == sorted(run["id"] for run in runs)
    for run in runs[2:]:
        loss, (f1,) = (reader.Scalars(run["id"], tag) for tag in ("train/loss", "eval/f1"))
        assert [point.step for point in loss] == list(range(1, 21))
        assert loss[-1].value == pytest.approx(run["final_loss"])
        assert (f1.step, f1.value) == (20, pytest.approx(run["quality"]["f1"]))


def test_parquet_holds_what_load_gives_for_measured_and_imported_runs(tmp_path, data):
    invoke("import", data / "logs/hf-trainer/multi-eval-sets.json", "--out", tmp_path / "r")
    write_run(tmp_path / "r", "mine", speed=96)
    for form in ("parquet", "tensorboard"):
        invoke("export", tmp_path / "r", "--format", form, "--out", tmp_path / form)
    tables = {name: bench.load(tmp_path / "r", table=name) for name in ("runs", "steps", "scores")}
    for name, table in tables.items():
        both = pd.read_parquet(tmp_path / f"parquet/{name}.parquet"), table
        pd.testing.assert_frame_equal(
            *(each.astype(object).where(each.notna(), None) for each in both)
        )
        assert table["id"].nunique() == 2
    mine = tables["steps"].query("label == 'mine' and timed == True")
    assert mine["samples"].sum() / mine["seconds"].sum() == pytest.approx(96)
    assert tables["runs"].query("label == 'mine'")["quality.f1"].item() == 80


def test_load_warns_of_a_damaged_run_and_gives_the_rest(tmp_path):
    write_run(tmp_path, "whole")
    (write_run(tmp_path, "broken") / "run.json").write_text("{")
    with pytest.warns(UserWarning, match="Left out a run"):
        assert bench.load(tmp_path)["label"].tolist() == ["whole"]
    with pytest.raises(bench.BenchError, match="Did you mean 'steps'"):
        bench.load(tmp_path, table="step")


def test_the_package_imports_nothing_until_used_and_report_stays_callable(tmp_path):
    code = (
        "import sys, bench; assert not {'numpy', 'click'} & set(sys.modules); "
        f"print([bench.report({str(tmp_path)!r} + '/r', out={str(tmp_path)!r}).name for _ in 'ab'])"
    )
    write_run(tmp_path / "r", "a", status="failed", steps=0, f1=None)
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found == "['index.html', 'index.html']\n"
