"""What bench tells people to use."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.analysis.groups import groups
from bench.cli.output import load
from bench.report.decision import decide
from tests.commands import invoke
from tests.made_up import WOBBLE, write_experiment, write_run

OUR_TERMS = re.compile(r"\b(arm|parity|lockstep|probe|repeat|verdict|unresolved|baseline)s?\b")


def decision(results, baseline=None, price=None):
    (group,) = groups(load([results]), baseline)
    return decide(group, price)


def write_arms(results, speeds, **own):
    """Each arm wobbles in its own way. `own` has more keys for the arm of that label."""
    for repeat in range(len(WOBBLE)):
        for place, (label, speed) in enumerate(speeds.items()):
            wobble = WOBBLE[repeat * (place + 1) % 5]
            write_run(results, label, speed * wobble, repeat=repeat + 1, **own.get(label, {}))
    return results


@pytest.mark.parametrize(
    ("changes", "headline"),
    [
        (
            {"ratios": [1.2, 1.201, 1.199]},
            "Use new: it is 20% faster than old and does the same work.",
        ),
        ({"ratios": [0.95, 0.951, 0.949]}, "Keep old: new is 5.0% slower."),
        ({"ratios": [0.1, 0.1001, 0.0999]}, "Keep old: new takes 10 times as long."),
        (
            {"ratios": [7.6, 7.61, 7.59]},
            "Use new: it is 7.6 times as fast as old and does the same work.",
        ),
        ({}, "Keep old: new ties with it."),
        (
            {"ratios": [0.9, 1, 1.1]},
            "Keep old for now: it is too early to tell whether new is faster.",
        ),
        ({"ratios": [1.5]}, "Keep old for now: it is too early to tell whether new is faster."),
        ({"status": "failed"}, "Keep old: new failed."),
        ({"both": {"status": "failed"}}, "There is nothing to recommend, because old failed."),
        (
            {"ratios": [2, 2.01, 1.99], "recipe": {"seed": 1}},
            "Keep old: new did different work, so its speed does not count.",
        ),
        (
            {"ratios": [3, 3.001, 2.999], "probes": []},
            "Keep old for now: new is 3.0 times as fast, but may do different work.",
        ),
    ],
)
def test_the_headline(tmp_path, changes, headline):
    assert decision(write_experiment(tmp_path, **changes)).headline == headline


def test_the_pick_is_the_fastest_that_did_the_work_and_its_ties_are_named(tmp_path):
    speeds = {"a": 100, "b": 120, "c": 120.1, "d": 80, "cheat": 900}
    write_arms(tmp_path, speeds, cheat={"step": {3: {"samples": 1}}})
    printed = invoke("compare", tmp_path, "--baseline", "a", "--json", code=1).stdout
    pick = json.loads(printed)["pick"]
    assert (pick["label"], pick["ties"]) == ("c", ["b"])
    for words in ("b ties with c.", "d is 33% slower than c.", "cheat did different work"):
        assert words in pick["text"]
    first, second = invoke("report", tmp_path, "--out", tmp_path / "out").stdout.splitlines()[:2]
    assert first.startswith("Use c:") and second.startswith("Cause")


def test_the_saving_is_that_of_the_full_job(tmp_path):
    """90,000 steps of 48 samples at 100 a second are 12 hours, of which a fifth is saved."""
    both = {"job_steps": 90_000}
    write_arms(tmp_path, {"old": 100, "new": 125}, old=both, new=both)
    pick = bench.compare(tmp_path, baseline="old", price=10)["pick"]
    assert pick["saved_seconds"] == pytest.approx(2.4 * 3600, rel=0.02)
    assert pick["saved_cost"] == pytest.approx(24, rel=0.02)
    assert re.search(r"new saves 2\.\d\d h .* of the 12\.\d\d h that old takes", pick["text"])


def test_what_speaks_against_the_pick_is_said(tmp_path):
    write_arms(tmp_path, {"old": 100, "new": 125}, new={"memory": 2**31, "f1": 70})
    text = decision(tmp_path).text
    assert "new needs 100% more memory than old." in text
    assert "new scored 10.00 worse than old in f1." in text


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([50, 100, 100.1, 150]), min_size=1, max_size=5),
    st.sampled_from(["x", "a label of many words that goes on and on and on"]),
    st.sampled_from([{}, {"status": "failed"}, {"probes": []}, {"recipe": {"seed": 1}}]),
)
def test_every_headline_is_short_and_plain(tmp_path_factory, speeds, name, last):
    labels = [f"{name} {number}" for number in range(len(speeds))]
    folder = tmp_path_factory.mktemp("results")
    write_arms(folder, dict(zip(labels, speeds, strict=True)), **{labels[-1]: last})
    headline = decision(folder).headline
    assert len(headline.split()) <= 20
    assert not OUR_TERMS.search(headline)
