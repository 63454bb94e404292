"""Host memory is never printed or judged as GPU memory."""

import json

import pytest

from bench.analysis.groups import groups
from bench.analysis.pick import pick
from bench.cli.output import load
from bench.report import tables
from tests.commands import compare, invoke
from tests.made_up import GPU_HOST, write_command, write_run

GIB = 2**30


def write_arms(results, **command):
    """`ddp` has 1 GiB on the host, 8 reserved on the GPU, and 9 there by the driver's account."""
    for repeat in (1, 2):
        shared = {"repeat": repeat, "hosts": [GPU_HOST], "mode": "sequential"}
        on_gpu = {"step": {3: {"gpu_reserved_bytes": 8 * GIB}}, "device": "cuda"}
        write_run(results, "ddp", gpu={"process_memory_bytes": 9 * GIB}, **on_gpu, **shared)
        write_command(results, "mine", memory=2 * GIB, **command, **shared)
    return results


def memory_verdict(results):
    found = compare(results, "--baseline", "ddp", "--allow", "unknown")["mine"]
    return found["metrics"][1], " ".join(found["reasons"])


def memory_columns(table):
    columns = zip(
        table.header,
        zip(*sorted(table.rows, key=lambda row: "ddp" not in row), strict=True),
        strict=True,
    )
    return {name: (cells[0], cells[-1]) for name, cells in columns if "memory" in name}


def test_a_commands_host_memory_does_not_stand_in_for_its_gpu_memory(tmp_path):
    metric, reasons = memory_verdict(write_arms(tmp_path))
    assert (metric["estimate"], metric["verdict"], metric["gates"]) == (None, "inconclusive", False)
    assert (
        "peak_memory is not judged"
        in invoke("compare", tmp_path, "--baseline", "ddp", code=3).stdout
    )
    assert "mine: The driver did not show what the command used of a GPU" in reasons
    (group,) = groups(load([tmp_path]))
    for table in (tables.arms(group, pick(group)), tables.runs(load([tmp_path]))):
        assert memory_columns(table) == {
            "Peak GPU memory": ("8.00 GiB", "-"),
            "Peak host memory": ("1.00 GiB", "2.00 GiB"),
        }
    ddp, mine = json.loads(invoke("export", tmp_path, "--format", "bencher").stdout).values()
    assert ddp["peak-memory"]["value"] == pytest.approx(8 * GIB)
    assert mine["peak-host-memory"]["value"] == pytest.approx(2 * GIB)
    assert "peak-memory" not in mine


def test_the_drivers_figure_is_held_against_the_drivers_figure(tmp_path):
    metric, reasons = memory_verdict(write_arms(tmp_path, gpu={"process_memory_bytes": 18 * GIB}))
    assert (metric["estimate"], metric["verdict"]) == (pytest.approx(2), "regression")
    assert metric["memory"] == "nvml_peak_process_memory_bytes"
    assert "driver did not show" not in reasons
    (group,) = groups(load([tmp_path]))
    expected = {"Peak GPU process memory": ("9.00 GiB", "18.00 GiB")}
    assert memory_columns(tables.arms(group, pick(group))) == expected


def test_what_tensors_held_is_not_held_against_what_the_allocator_reserved(tmp_path):
    metric, _ = memory_verdict(write_arms(tmp_path, logged={"peak_gpu_allocated_bytes": 6 * GIB}))
    assert metric["estimate"] is None


def test_a_cpus_run_is_not_held_against_a_gpus(tmp_path):
    write_run(tmp_path / "old", "ddp")
    write_run(tmp_path / "new", "ddp", experiment="f", step={3: {"gpu_reserved_bytes": 8 * GIB}})
    assert compare(tmp_path / "old", tmp_path / "new")["ddp"]["metrics"][1]["estimate"] is None
