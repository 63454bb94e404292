"""The judge, on the evidence that record.py took from real launches."""

import copy
import functools
import json
import re
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from bench.parity.evidence import TIMED_STEP
from bench.parity.findings import CauseKind
from bench.parity.judge import judge, judge_alone
from bench.report.parity import compared
from tests.parity import record
from tests.scripts.variants import FLAWS, HONEST, SHARDINGS

load = functools.cache(record.load)
SAME = ("identical", "equivalent")
CASES = json.loads((record.FOLDER / "expected.json").read_text())


def rows(table):
    return [(template, name) for template in table for name in table[template]]


def judged(group, name, baseline="old"):
    return judge(load(group)[baseline], load(group)[name])


def kinds(parity):
    return [cause.kind for cause in parity.causes]


def test_every_kind_of_cause_is_tried():
    assert {name.split("-")[0] for _, name in rows(FLAWS)} == set(get_args(CauseKind))


@pytest.mark.parametrize(("template", "name"), rows(FLAWS))
def test_a_flaw_is_named_without_its_consequences(template, name):
    found = judged(template, name)
    assert kinds(found) == [name.split("-")[0]], found.differences
    only_autocast = (template, name) == ("vision", "precision")
    assert found.level == ("equivalent" if only_autocast else "different")


@pytest.mark.parametrize(("template", "name"), rows(FLAWS))
def test_a_flaw_is_found_against_a_baseline_that_was_not_launched_first(template, name):
    assert kinds(judged(template, name, baseline="twin")) == kinds(judged(template, name))


@pytest.mark.parametrize(("template", "name"), rows(HONEST))
def test_an_honest_change_is_the_same_work_either_way_round(template, name):
    for found in (judged(template, name), judged(template, "old", baseline=name)):
        assert found.level in SAME, found.differences
        assert found.measured.probe_deviation < 1e-5


@pytest.mark.parametrize("way", SHARDINGS)
def test_a_sharded_model_agrees_with_one_process_unless_a_reduction_is_missing(way):
    for found in (judged("sharded", way, "single"), judged("sharded", "single", way)):
        assert found.level == "equivalent", found.differences
        assert found.measured.probe_deviation < 1e-5
    (cause,) = judged("sharded", f"{way}-unreduced", "single").causes
    assert cause.where == "norm.weight"


@pytest.mark.parametrize(
    ("group", "name", "advice"),
    [
        ("stream", "repeated_samples-ranks", "A stream takes no sampler"),
        ("stream", "repeated_samples-workers", "get_worker_info"),
        ("stream", "repeated_samples-one-batch", "Make the loader's iterator once"),
        ("windows", "repeated_samples", "add the rank to the seed"),
        ("text", "repeated_samples", "DistributedSampler"),
    ],
)
def test_repeated_rows_show_in_one_script_with_advice_that_fits_it(group, name, advice):
    (cause, *_) = judge_alone(load(group)[name]).causes
    assert (cause.kind, advice in cause.text) == ("repeated_samples", True), cause.text


def test_one_token_less_is_no_rounding_error():
    assert kinds(judged("text", "bf16-truncated", baseline="precision")) == ["samples"]


def test_an_average_that_forgets_the_running_statistics_is_named():
    (cause,) = judged("vision", "average-without-buffers", baseline="average").causes
    assert (cause.kind, cause.where) == ("state", "1.running_mean")
    assert "model of average-without-buffers keeps" in cause.text


@pytest.mark.parametrize(
    ("place", "is_a_fault"), [("sum before 5", True), ("attn before 5", False)]
)
def test_only_attention_may_round_more_than_other_modules(place, is_a_fault):
    first, second = load("vision")["autocast"], copy.deepcopy(load("vision")["autocast"])
    second.seen.by_layer.gaps[place] = 0.02
    assert kinds(judge(first, second)) == (["precision"] if is_a_fault else [])


@pytest.mark.parametrize("name", CASES)
def test_a_case_gets_its_expected_answer(name):
    found, expected = judged(name, "b", baseline="a"), CASES[name]
    if expected["work"] == "same":
        assert found.level in SAME, found.differences
        return
    assert found.level == "different", found.differences
    assert found.causes[0].kind in expected["kinds"], found.causes
    assert re.search(expected.get("mentions", ""), found.causes[0].text)


@pytest.mark.parametrize(
    ("name", "where", "setting"),
    [
        ("scale", "layers.17.self_attn", "scaling is 0.1375"),
        ("rope", "rotary_emb", "rope_theta is 90000"),
        ("gelu", "layers.0.mlp.act_fn", "class is GELU"),
        ("epsilon", "layers.0.input_layernorm", "eps is 1e-06"),
    ],
)
def test_a_fault_in_a_pretrained_bf16_model_is_named_at_its_module(name, where, setting):
    (cause,) = judged("smollm", name).causes
    assert (cause.kind, cause.where) == ("layer", where)
    assert setting in cause.text


@pytest.mark.parametrize("name", ["eager", "fp32"])
def test_rounding_in_a_pretrained_bf16_model_is_measured_and_passes(name):
    found = judged("smollm", name)
    assert found.level == "equivalent", found.differences
    assert any("as the precision explains" in each.text for each in found.differences)


@pytest.mark.parametrize(
    ("group", "name", "where", "step"),
    [
        ("eval_left_on_at_step_20", "b", "3", 21),
        ("hand_schedule", "b", None, 12),
        ("bn_momentum", "b", "1.running_mean", 1),
        ("wrong_backward", "b", "3.bias", 1),
        ("labels_shifted_twice", "b", "labels", 1),
        ("vision", "layer-later", "loss", 17),
        ("vision", "layer-activation", "2", 1),
        ("vision", "state-evaluation", "1.running_mean", 11),
        ("text", "state-reset", None, 11),
    ],
)
def test_a_cause_has_its_place(group, name, where, step):
    cause = judged(group, name, baseline="old" if group in FLAWS else "a").causes[0]
    assert (cause.where, cause.step) == (where, step), cause.text


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("autocast_cache", "precision"),
        ("checkpoint_redraws_dropout", "randomness"),
        ("adam_dummy_step", "state"),
        ("worker_seeds", "randomness"),
        ("eval_left_on_at_step_20", "train_mode"),
    ],
)
def test_one_script_alone_shows_what_needs_no_second(name, kind):
    assert kinds(judge_alone(load(name)["b"])) == [kind]
    assert judge_alone(load(name)["a"]).level == "identical"


def test_causes_say_by_how_much_and_where_to_look():
    assert judged("vision", "loss_scale").causes[0].text == (
        "loss_scale's gradient is 2.00 times old's, and 2 is loss_scale's accumulation count: the "
        "loss is probably not divided by it."
    )
    assert kinds(judged("text", "seed")) == ["sample_order", "initial_weights"]


def test_a_verdict_says_what_was_compared_and_what_was_not():
    twin, seed = judged("text", "twin"), judged("text", "seed")
    assert (twin.level, twin.compared_steps) == ("identical", 36)
    assert compared(twin).startswith("bench compared 36 steps as written (agreeing exactly), 4 ")
    assert "but not the steps after 36, or" in compared(twin)
    assert (seed.level, seed.compared_steps) == ("equivalent", 4)
    assert "as_written" in [each.kind for each in seed.not_checked]


def test_options_that_have_had_no_effect_yet_are_named():
    old, twin = load("text")["old"], load("text")["twin"]
    found = judge(old, replace(twin, arguments=["--freeze-after 500"]))
    assert found.level == "identical"
    assert "(--freeze-after 500) do later" in compared(found)


def timed(arm, later_losses):
    losses = [*(step.loss for step in arm.as_written.steps), *later_losses]
    steps = np.zeros(len(losses), TIMED_STEP)
    steps["loss"] = losses
    return replace(arm, timed=steps)


def test_timed_launches_add_their_losses_and_modes():
    old, twin = timed(load("text")["old"], [3, 3, 3]), load("text")["twin"]
    assert judge(old, timed(twin, [3, 3, 3])).level == "identical"
    parted = judge(old, timed(twin, [3, 4, 4]))
    assert parted.level == "unknown"
    assert parted.differences[0].text.startswith("from step 38 the loss differs")
    (cause,) = judge(old, replace(timed(twin, [3, 4, 4]), left_in_eval_at=38)).causes
    assert (cause.kind, cause.step) == ("train_mode", 38)


def test_agreeing_aligned_steps_never_overrule_losses_that_end_far_apart():
    old, seed = (load("text")[name] for name in ("old", "seed"))
    assert judge(timed(old, [1.3] * 400), timed(seed, [1.25] * 400)).level == "equivalent"
    assert judge(timed(old, [1.3] * 400), timed(seed, [0.2] * 400)).level == "unknown"


def as_an_earlier_release_stored_it(arm):
    arm = copy.deepcopy(arm)
    seen = arm.seen
    seen.replayed = seen.as_written = seen.by_layer = seen.gradient_dtype = None
    seen.settings, seen.buffers, seen.buffer_changes = {}, {}, {}
    if seen.rows:
        seen.rows.lowest, seen.rows.variants, seen.rows.draws = [], [], ""
    for step in seen.steps:
        step.shrinkage, step.dropout_inputs = {}, []
    return arm


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("adam_dummy_step", "equivalent"),
        ("autocast_cache", "identical"),
        ("bn_momentum", "identical"),
        ("honest_manual_decay", "different"),
        ("label_smoothing", "different"),
        ("wrong_backward", "different"),
    ],
)
def test_evidence_of_an_earlier_release_gives_the_verdict_that_it_gave(name, level):
    found = judge(*map(as_an_earlier_release_stored_it, load(name).values()))
    assert found.level == level
    assert "as_written" in [each.kind for each in found.not_checked]
