import json
import math
from dataclasses import replace

import numpy as np
import pytest

from bench.analysis import intervals
from bench.analysis.arms import experiments
from bench.analysis.explanation import Explanation, Factor
from bench.analysis.results import load_results
from bench.errors import BenchError
from bench.jobs.arms import parse_arms
from bench.jobs.load import read_job
from bench.launch.environment import Environment
from bench.planning.ablation import changes_between
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.report import explanation as answer
from tests.commands import bench, invoke, show, stacks
from tests.made_up import WOBBLE, write_experiment

ARMS = [
    "ddp-2020",
    "horovod-2020",
    "ddp:workers=2,micro_batch=8,bucket_cap_mb=5,label=two",
    "horovod:workers=4,micro_batch=4,compression=fp16,groups=2,seed=1,label=four",
    "ddp:workers=3,micro_batch=16,label=sixteen",
    "ddp:workers=4,micro_batch=12,label=twelve",
]


@pytest.fixture(scope="module")
def arms():
    return {arm.label: arm for arm in make_plan(Request(parse_arms(ARMS), read_job("smoke"))).arms}


def settings(changes):
    return [(hop.setting, hop.old, hop.new) for hop in changes]


@pytest.mark.slow
def test_the_way_between_the_2020_arms(arms):
    assert settings(changes_between(arms["ddp-2020"], arms["horovod-2020"])) == [
        ("padding", "max_length", "longest"),
        ("sync_every_micro_batch", "true", "false"),
        ("find_unused_parameters", "true", "false"),
        ("stack", "ddp", "horovod"),
    ]


@pytest.mark.slow
def test_each_hop_changes_one_thing_and_every_arm_on_the_way_can_run(arms):
    def flat(arm):
        tuned = {k: v for k, v in arm.options.items() if v != arm.default_options[k]}
        variables = {f"env.{name}": value for name, value in arm.environment.variables}
        return arm.job.values() | tuned | variables | {"stack": arm.stack, "workers": arm.workers}

    secret = replace(arms["four"], environment=Environment(variables=(("TOKEN", "hunter2"),)))
    for a, b in (arms["two"], secret), (secret, arms["two"]):
        changes = changes_between(a, b)
        assert [hop.start for hop in changes] + [b] == [a] + [hop.end for hop in changes]
        assert "hunter2" not in repr([settings(changes), [hop.end.label for hop in changes]])
        for hop in changes:
            assert {k for k, _ in flat(hop.start).items() ^ flat(hop.end).items()} == {hop.setting}
            assert 48 // hop.end.workers % hop.end.job.execution.micro_batch == 0
    with pytest.raises(BenchError, match="does not divide"):
        changes_between(arms["sixteen"], arms["twelve"])
    with pytest.raises(BenchError, match="differ in no setting"):
        changes_between(arms["two"], replace(arms["two"], label="twin"))


def factor(folder, setting, ratio, **candidate):
    write_experiment(folder / setting, [ratio * w for w in WOBBLE], experiment=setting, **candidate)
    return Factor.of(setting, "a", "b", *experiments(load_results([folder / setting])), [])


def test_factors_are_held_against_the_total(tmp_path):
    factors = [factor(tmp_path, "padding", 2.5), factor(tmp_path, "stack", 0.8)]
    right = Explanation(factors, factor(tmp_path, "total", 2))
    assert right.product.low < 2 < right.product.high < 2.02
    assert right.adds_up
    assert answer.finding(right).endswith("the largest resolved factor is padding, at 2.50.")
    wrong = Explanation(factors, factor(tmp_path, "other", 2.1))
    assert "do not multiply" in answer.notes(wrong)[0]
    failed = Explanation([factors[0], factor(tmp_path, "x", 1, status="failed")], right.total)
    assert (failed.product, failed.adds_up) == (None, None)
    assert "not explained" in answer.finding(failed)
    answer.write(failed, tmp_path)
    assert "it broke" in (tmp_path / "explanation.md").read_text()


def test_the_products_interval_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        changes = [rng.normal(math.log(2), spread, 3).tolist() for spread in (0.01, 0.03, 0.05)]
        product = intervals.sum_of_means(changes).exp()
        covered += product.low < 8 < product.high
    assert 0.93 < covered / 2000 < 0.975


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arm", "words"),
    [
        ("horovod:compression=bf16", "Choose from: fp16, none"),
        ("ddp:bucket_cap_mb=-1", "Give 0 or more"),
        ("horovod:env.HOROVOD_CYCLE_TIME=5", "Write cycle_time_ms=N instead"),
    ],
)
def test_a_bad_option_is_refused(arm, words):
    assert words in invoke("explain", *stacks("ddp", arm), "--dry-run", code=2).stderr


@pytest.mark.slow
def test_explain_measures_each_hop_and_the_total_apart(tmp_path):
    arms = stacks("ddp:padding=max_length,label=a", "horovod:label=b")
    small = ["--set", "global_batch=8", "--steps", 3, "--repeat", 1]
    found = json.loads(bench("explain", *arms, *small, "--json", "--out", tmp_path).stdout)
    assert [(each["setting"], each["parity"]) for each in found["factors"]] == [
        ("padding", "equivalent"),
        ("stack", "identical"),
    ]
    ratios = [each["speed_ratio"] for each in found["factors"]]
    assert found["product"]["speed_ratio"] == pytest.approx(math.prod(ratios))
    assert "depend on the order" in found["notes"][-1]
    runs = show(tmp_path)
    assert [(run["steps"], run["shortened"]) for run in runs] == [(3, True)] * 6
    a, b = (run for run in runs if run["experiment"] == found["total"]["experiment"])
    assert found["total"]["speed_ratio"] == pytest.approx(
        b["samples_per_second"] / a["samples_per_second"]
    )
    assert len(list(tmp_path.glob("*/*/probes/*"))) == 3
    assert len(list(tmp_path.glob("*/explanation.*"))) == 4
