"""Parity's rules, on runs with chosen figures. test_training.py has real flawed runners."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.parity.drift import find_drift
from bench.parity.evidence import TIMED_STEP
from tests.commands import compare, invoke
from tests.made_up import probe, write_experiment, write_run


def judged(results):
    return compare(results, "--baseline", "old")["new"]


def with_steps(base, *changes, **fields):
    steps = [base.steps[0].model_copy(update=each) for each in changes]
    return base.model_copy(update={"steps": steps, **fields})


def in_bf16(results, steps, **candidate):
    both = {"probes": [probe(), probe("bf16")], "execution": {"precision": "bf16"}}
    probes = [probe(), with_steps(probe("bf16"), *steps)]
    return judged(write_experiment(results, both=both, probes=probes, **candidate))


@pytest.mark.parametrize(
    ("setting", "parity"),
    [
        ({"env": {"NCCL_DEBUG": "INFO"}}, "different"),
        ({"versions": {"torch": "2.0", "numpy": "3"}}, "different"),
        ({"versions": {"torch": "2.1"}}, "equivalent"),
        ({"env": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}, "equivalent"),
        ({"execution": {"precision": "bf16", "padding": "max_length"}}, "equivalent"),
    ],
)
def test_only_settings_that_change_arithmetic_widen_the_tolerance(tmp_path, setting, parity):
    assert in_bf16(tmp_path, [{"gradient_norm": 2.4}], **setting)["parity"] == parity


def test_rounding_may_grow_after_the_first_low_precision_step_but_not_to_a_factor_of_two(tmp_path):
    assert in_bf16(tmp_path / "a", [{}, {"gradient_norm": 2.4}])["parity"] == "identical"
    assert in_bf16(tmp_path / "b", [{}, {"gradient_norm": 4.0}])["parity"] == "different"


def test_the_agreement_of_fp32_and_bf16_is_not_that_of_their_fp32_probes(tmp_path):
    probes = [probe(), probe("bf16", gradient_norm=1.8)]
    write_experiment(tmp_path, probes=probes, execution={"precision": "bf16"})
    text = invoke("compare", tmp_path, "--baseline", "old").stdout
    assert "agreeing exactly in fp32, and within 10.0% in their own precision" in text
    assert judged(tmp_path)["own_precision_deviation"] == pytest.approx(0.1)


def test_another_lora_rank_is_another_model(tmp_path):
    both = {"recipe": {"lora_rank": 4}}
    (cause,) = judged(write_experiment(tmp_path, both=both, recipe={"lora_rank": 8}))["causes"]
    assert (cause["kind"], cause["where"], cause["step"]) == ("model", None, None)


def test_a_verdict_says_how_many_steps_it_rests_on(tmp_path):
    found = judged(write_experiment(tmp_path))
    assert found["compared"].startswith(
        f"bench compared the samples, learning rates and losses of {found['compared_steps']} steps"
    )
    assert [each["kind"] for each in found["not_checked"]] == ["clipping"]


def test_shorter_repeats_do_not_shorten_the_reach_of_a_whole_one(tmp_path):
    for label in ("old", "new"):
        write_run(tmp_path, label, repeat=1, arms=["old", "new"])
        write_run(tmp_path, label, repeat=2, arms=["old", "new"], steps=8, job_steps=14)
    found = judged(tmp_path)
    assert found["compared_steps"] == 14
    assert [each["kind"] for each in found["not_checked"]] == ["clipping"]


def clipping(**received):
    step = {"received_norms": received, "received_norm": np.hypot.reduce(list(received.values()))}
    return [with_steps(probe(), step, max_grad_norm=1.0)]


def test_the_optimizers_gradient_is_compared_by_parameter(tmp_path):
    both = {"probes": clipping(a=0.6, b=0.8, rounding=1e-9)}
    honest = write_experiment(tmp_path / "a", both=both, probes=clipping(a=0.6, b=0.8, rounding=0))
    assert judged(honest)["parity"] == "identical"
    assert "the clipping of" not in invoke("compare", honest, "--baseline", "old").stdout
    swapped = write_experiment(tmp_path / "b", both=both, probes=clipping(a=0.8, b=0.6, rounding=0))
    (text,) = judged(swapped)["differences"]
    assert text.endswith("norm 0.6 against 0.8 for a, and 2 of 3 parameters differ")


def test_a_missed_clipping_that_both_arms_share_is_found(tmp_path):
    found = judged(write_experiment(tmp_path, both={"probes": clipping(a=2.0)}))
    assert found["parity"] == "different"
    assert "the optimizer of old received a gradient of norm 2" in found["differences"][0]


def test_probes_that_did_not_see_the_clipping_say_so_and_still_compare(tmp_path):
    newer = with_steps(probe(), {}, {}, {}, {"loss_factor": 4.0, "gradient_norm": 8.0})
    write_experiment(tmp_path, probes=[newer])
    text = invoke("compare", tmp_path, "--baseline", "old").stdout
    assert "identical" in text
    assert "but not the clipping of old and new" in text


def test_losses_that_part_gradually_are_named_with_their_step(tmp_path):
    gaps = {step: {"loss": 2 / step + 1e-5 * 4 ** (step - 5)} for step in range(5, 13)}
    write_experiment(tmp_path, step=gaps)
    found = judged(tmp_path)
    assert (found["parity"], found["drift_from_step"]) == ("identical", 9)
    assert "from step 9 the losses part" in invoke("compare", tmp_path, "--baseline", "old").stdout
    headline = invoke("report", tmp_path, "--out", tmp_path / "report").stdout
    assert "their losses part from step 9" in headline


def test_a_sudden_parting_leaves_parity_unknown(tmp_path):
    found = judged(write_experiment(tmp_path, step={9: {"loss": 5}}))
    assert (found["parity"], found["verdict"]) == ("unknown", "inconclusive")
    assert found["differences"][0].startswith("from step 9 the loss differs")
    assert found["loss_drift"] == pytest.approx(10 - 4 / 9)


def run(losses):
    steps = np.ones(len(losses), TIMED_STEP)
    steps["loss"] = losses
    return steps


@given(st.integers(0, 2**32 - 1), st.integers(20, 280))
def test_dropout_noise_is_no_drift_and_a_run_that_stops_learning_is(seed, stuck):
    rng, curve = np.random.default_rng(seed), np.linspace(2, 1, 300)
    a, b = (curve * rng.normal(1, 0.05, 300) for _ in range(2))
    assert find_drift(run(a), run(b), same_rounding=False) is None
    b[stuck:] += 1.5
    assert find_drift(run(a), run(b), same_rounding=False).step in (stuck, stuck + 1)
