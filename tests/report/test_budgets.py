"""What is shown of an experiment whose runs a budget gave different lengths."""

import json

import numpy as np
import pytest

from bench.analysis.curves import Curve
from bench.analysis.groups import groups
from bench.analysis.results import load_results
from bench.report import score_charts, terminal, time_charts
from tests.commands import compare, invoke, show
from tests.made_up import write_experiment, write_run

JOB_STEPS = 100


def write_repeat(results, repeat, steps, f1, planned=None):
    """`steps` and `f1` hold a value for each of two arms. A step after warm-up takes a second."""
    shared = {"arms": ["old", "new"], "job_steps": JOB_STEPS, "repeat": repeat}
    for label, own, score in zip(shared["arms"], steps, f1, strict=True):
        write_run(results, label, 48, steps=own, f1=score, planned_steps=planned or own, **shared)


def shown(results):
    (group,) = groups(load_results([results]))
    return group, terminal.findings(group, results), score_charts.speed_against_quality(group)


def judged_metrics(results):
    return json.dumps(compare(results, "--baseline", "old")["new"]["metrics"])


def test_the_whole_job_gives_the_scores_and_totals_and_every_repeat_the_speed(tmp_path):
    write_repeat(tmp_path, 1, (30, 30), (40, 20))
    write_repeat(tmp_path, 2, (100, 100), (80, 80))
    write_repeat(tmp_path, 3, (20, 20), (None, None))
    group, text, chart = shown(tmp_path)
    assert group.arms["new"].score("f1").estimate == 80
    assert len(group.comparisons[0].log_speed_ratios) == 3
    assert (group.comparisons[0].verdict, group.example.training.shortened) == ("pass", False)
    assert "2.0 min" in text and "Projection" not in text and "(shortened)" not in text
    assert chart.get_suptitle() == "Speed against EM and F1"
    assert "f1" in judged_metrics(tmp_path)


@pytest.mark.parametrize("planned", [30, JOB_STEPS], ids=["planned", "cut by the deadline"])
def test_the_score_of_a_shortened_run_is_labelled_and_never_judged(tmp_path, planned):
    write_repeat(tmp_path, 1, (30, 30), (40, 20), planned)
    write_repeat(tmp_path, 2, (20, 20), (None, None))
    _, text, chart = shown(tmp_path)
    assert "Shortened: scored after" in text and "30 of 100 steps" in text
    assert "shortened run: 30 of 100 steps" in chart.get_suptitle()
    run = show(tmp_path)[0]
    assert run["shortened"] and "scored after 30 of the job's 100 steps" in run["warnings"][0]
    assert "f1" not in judged_metrics(tmp_path)
    assert '"f1"' not in invoke("export", tmp_path, "--format", "bencher").stdout


@pytest.mark.parametrize("steps", [(100, 60), (60, 100), (60, 40)])
def test_scores_of_different_lengths_are_not_compared(tmp_path, steps):
    write_repeat(tmp_path, 1, steps, (80, 50), JOB_STEPS)
    group, text, chart = shown(tmp_path)
    assert group.comparisons[0].parity.level == "identical"
    assert "do not compare their scores" in text
    assert "do not compare their scores" in chart.get_supxlabel().replace("\n", " ")
    assert "f1" not in judged_metrics(tmp_path)


@pytest.mark.parametrize("f1", [3.5, 99.5, 100])
def test_score_axes_end_where_the_score_does(tmp_path, f1):
    *_, chart = shown(write_experiment(tmp_path, both={"f1": f1}))
    for axes, score in zip(chart.axes, (f1 - 3, f1), strict=True):
        bottom, top = axes.get_ylim()
        assert 0 <= bottom < score <= top <= 100


def test_throughput_has_one_line_and_one_band_for_each_arm(tmp_path):
    group, *_ = shown(write_experiment(tmp_path))
    (axes,) = time_charts.throughput(group).axes
    assert (len(axes.lines), len(axes.collections)) == (2, 2)


def test_a_band_takes_each_launch_only_as_far_as_it_went():
    launches = [([1, 3], [10, 30]), ([1, 2], [2, 4]), ([1, 2], [6, 6])]
    found = time_charts.band([Curve(np.array(x), np.array(y)) for x, y in launches])
    assert np.array(found).tolist() == [[1, 2, 3], [2, 4, 30], [6, 6, 30], [10, 20, 30]]
