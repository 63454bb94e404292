"""Checks a short log of each shape: whole, cut, and saved differently."""

import gzip
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.errors import BenchError
from bench.importers import reading
from tests.commands import ROOT
from tests.importers.test_saved_forms import FORMS
from tests.logs import figures, imported

FOLDER = ROOT / "tests/fixtures/logs/cases"
CASES = json.loads((FOLDER / "expected.json").read_text())
EVENTS = next(FOLDER.glob("events.*"))
TEXTS = [case for case in CASES if case["file"] != EVENTS.name]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["file"] for case in cases])


@each(CASES)
def test_a_case_gives_its_right_values(case):
    runs, expected = imported(FOLDER / case["file"], *case["args"]), dict(case["expected"])
    assert len(runs) == expected.pop("runs")
    assert expected.pop("warning_contains", "") in " ".join(runs[0]["warnings"])
    for key, right in expected.items():
        for run, value in zip(runs, right if isinstance(right, list) else [right], strict=True):
            assert run[key] == (pytest.approx(value, 1e-3) if type(value) is float else value), key


@each(TEXTS)
def test_a_saved_form_gives_what_the_clean_file_gives(case, tmp_path):
    clean, copy = figures(imported(FOLDER / case["file"], *case["args"])), tmp_path / case["file"]
    for name, form in FORMS.items():
        if name != "lost line breaks" or copy.suffix not in (".csv", ".jsonl"):
            saved = form((FOLDER / case["file"]).read_text())
            copy.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
            assert figures(imported(copy, *case["args"])) == clean, name


@each(TEXTS)
@settings(max_examples=12)
@given(st.data())
def test_a_log_cut_at_any_line_gives_the_right_speed_or_none(case, tmp_path_factory, data):
    """Each case trains at a steady pace, so every part of it has the speed of the whole."""
    lines = (FOLDER / case["file"]).read_text().splitlines(keepends=True)
    header = int(case["file"].endswith(".csv"))
    start = data.draw(st.just(header) | st.integers(header, len(lines) - 5))
    end = data.draw(st.just(len(lines)) | st.integers(start, len(lines)))
    cut = tmp_path_factory.mktemp("cut") / case["file"]
    cut.write_text("".join(lines[:header] + lines[start:end]))
    named = (word.split("=") for flag, word in pairwise(case["args"]) if flag == "--column")
    try:
        reading.read_paths([cut], dict(named), print)
    except BenchError as error:
        assert "no training log" in str(error)
        return
    batch = [] if "samples_per_second" in case["expected"] else ["--set", "global_batch=10"]
    whole = imported(FOLDER / case["file"], *case["args"], *batch)
    for run in imported(cut, *case["args"], *batch):
        speeds = [pytest.approx(each["samples_per_second"] or 0, 0.03) for each in whole]
        assert run["samples_per_second"] in [None, *speeds]
        assert (run["steps"] or 0) <= max(each["steps"] or 0 for each in whole)


def test_an_event_file_that_is_renamed_packed_or_cut_off(tmp_path):
    (whole,) = figures(imported(EVENTS, "--set", "global_batch=4"))
    assert whole["samples_per_second"] == 8
    (tmp_path / "packed").write_bytes(gzip.compress(EVENTS.read_bytes()))
    assert figures(imported(tmp_path / "packed", "--set", "global_batch=4")) == [whole]
    for length in range(200, EVENTS.stat().st_size, 97):
        (tmp_path / "cut").write_bytes(EVENTS.read_bytes()[:length])
        (run,) = imported(tmp_path / "cut", "--set", "global_batch=4")
        assert run["samples_per_second"] == 8 and run["steps"] <= 400
