"""A part of benchmarks/gpu.py that fails or hangs loses nothing that was measured."""

import importlib
import json
import os
import signal

import pytest

from tests.commands import ROOT


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


def test_each_part_keeps_its_figures_however_it_ends(gpu, tmp_path):
    def part(ending):
        yield {"figure": 1}
        ending()
        yield {"figure": 2}

    report = gpu.Report(tmp_path / "gpu.json", rehearsal=True)
    report.run("raises", 60, lambda: part(lambda: 1 / 0))
    report.run("dies", 60, lambda: part(lambda: os._exit(7)))
    report.run("hangs", 0.1, lambda: part(signal.pause))
    report.run("loses a launch", 60, lambda: iter([{"launches": {"a": {}, "b": {"error": "x"}}}]))
    report.run("works", 60, lambda: part(lambda: None))

    parts = json.loads((tmp_path / "gpu.json").read_text())["parts"]
    assert {name: (each["status"], each.get("error")) for name, each in parts.items()} == {
        "raises": ("failed", "ZeroDivisionError: division by zero"),
        "dies": ("failed", "Its process ended with code 7."),
        "hangs": ("timed_out", "It was stopped at its deadline of 0 s."),
        "loses a launch": ("failed", "These failed: b."),
        "works": ("completed", None),
    }
    assert [parts[name]["figure"] for name in ("raises", "dies", "works")] == [1, 1, 2]


def test_a_deviation_is_relative_to_the_larger_value_and_unknown_after_an_overflow(gpu):
    found = gpu.gpu_parts.deviations({"loss": [4.0, 0.0, None]}, {"loss": [5.0, 0.0, 1.0]})
    assert found == {"loss": [0.2, 0.0, None]}
