import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis.steps import join_ranks
from bench.store.events import STEP, RankEvents
from bench.store.lines import step_row
from bench.store.owner import current_owner
from tests.commands import invoke, show
from tests.made_up import probe, step_event, write_run


def rank(seconds, **changes):
    rows = [step_row(step_event(n, t, **changes)) for n, t in enumerate(seconds, 1)]
    return RankEvents(np.array(rows, STEP))


def test_known_figures(tmp_path):
    write_run(tmp_path, "a", speed=96, steps=14)
    (run,) = show(tmp_path)
    expected = {
        "steps": 14,
        "samples_per_second": 96,
        "tokens_per_second": 3600,
        "train_seconds": 2 * 5 + 12 * 0.5,
        "wall_seconds": 24,
        "padding_share": 0.25,
        "final_loss": 4 / 14,
        "peak_host_memory_bytes": 2**30,
        "cpu_cores_used": 2,
    }
    assert {key: run[key] for key in expected} == pytest.approx(expected)
    phases = {
        "startup": 5,
        "data": 1.6,
        "forward_backward": 11.2,
        "optimizer": 3.2,
        "evaluation": 2,
        "other": 1,
    }
    assert run["phase_seconds"] == pytest.approx(phases)
    assert {value for key, value in run.items() if "gpu" in key or "nvml" in key} == {None}
    assert run["warnings"] == []


def test_where_the_time_goes(tmp_path):
    """One rank works for 0.4 s of each 0.5 s step and the other for 0.3 s; the rest they wait."""
    step = {"communication_seconds": 0.1, "reduced_bytes": 2**20, "flops": 10**9}
    peak = probe().model_copy(update={"peak_flops_per_second": 16e9})
    run = write_run(tmp_path, "a", 96, step=dict.fromkeys(range(1, 15), step), probes=[peak])
    file = run / "events/rank-1.jsonl"
    file.write_text(file.read_text().replace('cation_seconds": 0.1', 'cation_seconds": 0.2'))
    invoke("report", tmp_path, "--price", 300, "--out", tmp_path / "report")
    (run,) = json.loads((tmp_path / "report/summary.json").read_text())
    expected = {
        "data_seconds_per_step": 0.05,
        "communication_seconds_per_step": 0.1,
        "imbalance_seconds_per_step": 0.05,
        "reduced_bytes_per_step": 2**20,
        "flops_per_second": 4e9,
        "peak_flops_share": 0.25,
        "cost": 2,
    }
    assert {key: run[key] for key in expected} == pytest.approx(expected)
    assert run["phase_seconds"]["communication"] == pytest.approx(1.4)
    assert sum(run["phase_seconds"].values()) == pytest.approx(run["wall_seconds"])
    text = (tmp_path / "report/report.md").read_text()
    for row in ("communication, per step | 100 ms", "FLOP/s | 4.00 G", "Cost per run | 2.00"):
        assert row in text


def test_gpu_figures(tmp_path):
    write_run(tmp_path, "a", gpu={"foreign_processes": 1}, step={3: {"gpu_reserved_bytes": 5000}})
    (run,) = show(tmp_path)
    assert (run["peak_gpu_memory_bytes"], run["nvml_peak_device_memory_bytes"]) == (5000, 2**33)
    assert (run["nvml_energy_joules"], run["nvml_power_watts"]) == pytest.approx((300 * 15.36, 300))
    assert run["nvml_peak_process_memory_bytes"] is None
    assert "Another process" in run["warnings"][0]


def test_a_shortened_run_is_marked_and_projected(tmp_path):
    write_run(tmp_path, "a", speed=96, steps=14, job_steps=1002, f1=None)
    (run,) = show(tmp_path)
    assert run["shortened"]
    assert run["projected_train_seconds"] == pytest.approx(10 + 500)


def test_a_turn_lasts_as_long_as_its_slowest_rank():
    assert join_ranks([rank([3, 1]), rank([1, 3])]).seconds.sum() == pytest.approx(6)
    assert join_ranks([rank([3, 1], turn=1), rank([1, 3], turn=1)]).seconds.sum() == pytest.approx(
        4
    )


@given(st.lists(st.floats(0.01, 100), min_size=3, max_size=80))
def test_speed_is_total_work_over_total_time_and_the_eta_runs_out(seconds):
    steps = join_ranks([rank(seconds), rank([*seconds, 5.0])], untimed=2)
    assert steps.rate("samples") == pytest.approx(48 * len(seconds[2:]) / sum(seconds[2:]))
    eta = steps.eta_seconds(len(seconds))
    assert eta[2] == pytest.approx(seconds[2] * (len(seconds) - 3))
    assert eta[-1] == 0


def test_a_run_with_no_steps_has_nulls_not_zeros(tmp_path):
    write_run(tmp_path, "a", steps=0)
    (run,) = show(tmp_path)
    assert (run["steps"], run["quality"]["f1"]) == (0, 80)
    assert {
        run[key] for key in ("samples_per_second", "train_seconds", "final_loss", "padding_share")
    } == {None}


def test_an_unfinished_run_is_running_only_while_its_process_lives(tmp_path):
    owner = current_owner()
    write_run(tmp_path, "alive", status=None, owner=owner)
    write_run(tmp_path, "pid reused", status=None, owner=owner.model_copy(update={"started": -9}))
    assert [run["status"] for run in show(tmp_path)] == ["running", "interrupted"]


@given(st.integers(0, 4000), st.sampled_from(["rank-1", "launcher", "host-0"]))
def test_a_cut_off_event_file_never_gives_a_wrong_total(tmp_path_factory, size, name):
    results = tmp_path_factory.mktemp("cut")
    file = write_run(results, "a", speed=96) / f"events/{name}.jsonl"
    file.write_bytes(file.read_bytes()[:size])
    (run,) = show(results)
    assert run["train_seconds"] == pytest.approx(16) or (
        run["train_seconds"] is None and "cut off" in run["warnings"][-1]
    )


def test_a_damaged_or_newer_run_costs_only_itself(tmp_path):
    write_run(tmp_path, "good")
    (write_run(tmp_path, "damaged") / "run.json").write_text("{")
    write_run(tmp_path, "newer", format_version=2)
    result = invoke("show", tmp_path, "--json")
    assert [run["label"] for run in json.loads(result.stdout)] == ["good"]
    assert "not valid JSON" in result.stderr
    assert "Upgrade bench" in result.stderr


def test_a_copy_is_not_another_measurement(tmp_path):
    shutil.copytree(write_run(tmp_path, "a"), tmp_path / "copy")
    assert len(show(tmp_path)) == 1


def test_no_runs_is_bad_input(tmp_path):
    assert "no readable runs" in invoke("show", tmp_path, code=2).stderr
    assert "does not exist" in invoke("report", tmp_path / "none", code=2).stderr
