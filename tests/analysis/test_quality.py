"""Scores and times to a target over seeds, against known answers."""

import json

import pytest

from bench.analysis.groups import groups
from bench.analysis.results import load_results
from bench.report.decision import decide
from tests.commands import compare
from tests.made_up import write_run

MONITORING = {"target_score": 50, "stop_at_target": True}


def stopped_run(results, label, steps, f1, seed, repeat=None):
    """Each step after the warm-up's 20 s takes one second."""
    shared = {"arms": ["old", "new"], "mode": "sequential", "planned_steps": 99, "job_steps": 99}
    shared |= {"course": MONITORING, "recipe": {"seed": seed}, "repeat": repeat or seed}
    run = write_run(results, label, 48, steps=steps, f1=f1, **shared)
    with (run / "events/launcher.jsonl").open("a") as file:
        print(json.dumps({"event": "evaluation", "step": steps, "scores": {"f1": f1}}), file=file)


@pytest.mark.parametrize(("steps", "verdict"), [(20, "inconclusive"), (40, "regression")])
def test_scores_are_judged_only_at_the_same_step(tmp_path, steps, verdict):
    for seed in (1, 2, 3):
        stopped_run(tmp_path, "old", 40, 58 + seed / 10, seed)
        stopped_run(tmp_path, "new", steps, 50.5, seed)
    found = compare(tmp_path, "--baseline", "old")["new"]
    assert found["verdict"] == verdict
    (group,) = groups(load_results([tmp_path]), "old")
    assert ("stopped at different steps" in " ".join(found["reasons"])) == (steps != 40)
    assert ("until one stopped early" in decide(group).text) == (steps != 40)


def test_the_time_to_a_target_has_an_interval_only_over_seeds(tmp_path):
    for repeat in range(1, 7):
        stopped_run(tmp_path, "old", 22, 60, 1, repeat)
        stopped_run(tmp_path, "new", *((22, 60, 1) if repeat % 2 else (42, 60, 2)), repeat)
    arms = groups(load_results([tmp_path]))[0].arms
    one, two = (arms[label].seconds_to_target for label in ("old", "new"))
    assert (one.estimate, one.low) == (pytest.approx(40), None)
    middle, factor = (40 * 60) ** 0.5, 1.5 ** (12.7062 / 2)
    assert (two.estimate, two.high) == pytest.approx((middle, middle * factor), rel=1e-4)


def test_an_interval_stays_within_what_the_score_can_be(tmp_path):
    for seed, f1 in ((1, 0.91), (2, 0.94)):
        write_run(
            tmp_path, "a", f1=f1, repeat=seed, recipe={"seed": seed, "task": "classification"}
        )
    found = groups(load_results([tmp_path]))[0].arms["a"].score("f1")
    assert (found.low, found.high) == pytest.approx((0.7344, 1), abs=1e-4)
