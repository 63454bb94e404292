"""Known answers, and seeded simulations of the noise that shared machines have."""

from collections import Counter

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis import intervals
from bench.analysis.calibration import resolution
from bench.analysis.history import find_shifts
from bench.analysis.intervals import Interval
from bench.analysis.pairing import paired_outcome
from bench.analysis.verdicts import METRICS
from bench.launch.turns import balanced

SPEED = METRICS["speed"]
STEPS = 40
TURN = np.argsort(
    [arm for n in range(STEPS) for arm in balanced([0, 1], n)], kind="stable"
).reshape(2, -1)
samples = st.lists(st.integers(-1000, 1000), min_size=2, max_size=12, unique=True)


@given(samples, samples)
def test_intervals_equal_scipys(old, new):
    for ours, theirs in (
        (intervals.mean(old), scipy.stats.ttest_1samp(old, 0)),
        (intervals.difference(old, new), scipy.stats.ttest_ind(new, old, equal_var=False)),
    ):
        assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval()), abs=1e-6)


@pytest.mark.parametrize(
    ("metric", "interval", "verdict"),
    [
        ("speed", (0.99, 0.97, 1.01), "pass"),
        ("speed", (0.98, 0.975, 0.985), "pass"),
        ("speed", (0.96, 0.93, 0.99), "regression"),
        ("speed", (0.975, 0.96, 0.99), "inconclusive"),
        ("speed", (0.90, 0.80, 1.0), "inconclusive"),
        ("speed", (0.5,), "inconclusive"),
        ("peak_memory", (0.5, 0.4, 0.6), "pass"),
        ("peak_memory", (1.2, 1.05, 1.3), "regression"),
        ("peak_memory", (1.08, 1.01, 1.15), "inconclusive"),
        ("f1", (-0.2, -0.9, 0.5), "pass"),
        ("f1", (-1.5, -2.5, -0.5), "regression"),
    ],
)
def test_the_verdict_table(metric, interval, verdict):
    assert METRICS[metric].judge(Interval(*interval)) == verdict


def launches(rng, count, bias, slowdown=1.0):
    """Lockstep repeats: drift of about 2x, steps stalled up to 3x, and a bias for each launch."""
    drift = np.exp(
        np.cumsum(rng.normal(0, 0.02, (count, 2 * STEPS)), 1) + rng.uniform(0, 0.7, (count, 1))
    )
    stalls = np.where(rng.random(drift.shape) < 0.01, rng.uniform(1.5, 3, drift.shape), 1)
    seconds = (drift * stalls * rng.lognormal(0, 0.04, drift.shape))[:, TURN].sum(2)
    seconds *= rng.lognormal(0, bias, (count, 2)) * [1, slowdown]
    return (1 / seconds).tolist()


def auto(pairs):
    """Stops as `--repeat auto` does, and returns the outcome and the number of repeats."""
    for done in range(1, len(pairs) + 1):
        outcome = paired_outcome(SPEED, pairs[:done], intervals.anytime)
        if outcome.verdict != "inconclusive":
            break
    return outcome, done


@pytest.mark.parametrize("repeats", [3, 6])
@pytest.mark.parametrize("bias", [0.01, 0.08])
def test_intervals_cover_the_truth_95_times_in_100(repeats, bias):
    rng = np.random.default_rng(1)
    found = [
        paired_outcome(SPEED, launches(rng, repeats, bias, 1.25)).interval for _ in range(2000)
    ]
    coverage = np.mean([interval.low <= 0.8 <= interval.high for interval in found])
    print(f"coverage {coverage:.3f}")
    assert 0.935 < coverage < 0.97


@pytest.mark.parametrize("first_spread", [0.1, 0.5])
def test_intervals_hold_when_the_scored_repeat_is_longer_and_so_less_noisy(first_spread):
    logs = np.random.default_rng(6).normal(0, 0.02, (1000, 12))
    logs[:, 0] *= first_spread

    def misses(values, method):
        found = intervals.mean(list(values), method)
        return not found.low <= 0 <= found.high

    for count in (3, 6):
        assert np.mean([misses(each[:count], intervals.fixed) for each in logs]) < 0.06
    ever = [any(misses(each[:n], intervals.anytime) for n in range(3, 13)) for each in logs]
    assert np.mean(ever) < 0.05


@pytest.mark.parametrize("bias", [0.005, 0.03, 0.085])
def test_stopping_when_settled_keeps_false_regressions_rare_and_intervals_true(bias):
    rng = np.random.default_rng(2)
    found = [auto(launches(rng, 24, bias))[0] for _ in range(600)]
    assert np.mean([each.verdict == "regression" for each in found]) < 0.015
    assert np.mean([each.interval.low <= 1 <= each.interval.high for each in found]) > 0.95


def test_adding_the_advised_repeats_hardly_adds_false_regressions():
    """The noise is far above the threshold, which is the worst case."""
    rng, at_first, in_all = np.random.default_rng(8), 0, 0
    for _ in range(1000):
        logs = rng.normal(0, 0.3, 48).tolist()
        looks = [intervals.mean(logs[:3])]
        looks += [intervals.mean(logs[:count], intervals.anytime) for count in range(6, 49, 3)]
        verdicts = [SPEED.judge(look.exp()) for look in looks]
        at_first += verdicts[0] == "regression"
        in_all += next((each for each in verdicts if each != "inconclusive"), "") == "regression"
    print(f"false regressions in 1,000: {at_first} at the first look, {in_all} in all")
    assert in_all < 40
    assert in_all - at_first < 15


def test_the_ratio_of_sums_gives_a_rare_slow_step_its_weight():
    found = intervals.ratio_of_sums([1.0] * 40, ([1.0] * 19 + [21.0]) * 2)
    assert found.estimate == pytest.approx(0.5)
    assert found.low < 0.5 < found.high


def test_a_five_percent_slowdown_is_caught_and_a_twofold_one_at_once():
    rng = np.random.default_rng(3)
    verdicts = Counter(auto(launches(rng, 24, 0.005, 1.05))[0].verdict for _ in range(200))
    assert verdicts["regression"] > 0.9 * 200
    assert verdicts["pass"] < 0.01 * 200
    assert max(auto(launches(rng, 24, 0.005, 2))[1] for _ in range(200)) <= 4


@given(samples)
def test_an_anytime_interval_is_never_narrower_than_the_fixed_one(values):
    fixed, anytime = intervals.mean(values), intervals.mean(values, intervals.anytime)
    if len(values) == 2:  # two values rule nothing out
        assert (anytime.low, anytime.high) == (None, None)
    else:
        assert anytime.low < fixed.low < fixed.high < anytime.high


def test_the_repeats_said_to_be_needed_settle_the_verdict():
    logs = [-0.03, 0.03, -0.03, 0.03]
    needed = SPEED.repeats_to_settle(logs)
    for count, verdict in ((needed, "pass"), (needed - 1, "inconclusive")):
        half = scipy.stats.t.ppf(0.975, count - 1) * np.std(logs, ddof=1) / count**0.5
        assert SPEED.judge(Interval(0, -half, half).exp()) == verdict


def test_calibration_names_a_change_that_is_found_four_times_in_five():
    rng = np.random.default_rng(4)
    twin = rng.normal(size=6)
    found = resolution(0.02 * twin / twin.std(ddof=1), threshold=0.03)
    shifted = rng.normal(np.log(1 - found.smallest_change), 0.02, (2000, 6))
    assert 0.75 < np.mean([intervals.mean(list(logs)).high < 0 for logs in shifted]) < 0.85
    assert found.repeats_needed == 6


def test_an_old_shift_does_not_hide_the_next_and_one_odd_night_is_none():
    noise = np.random.default_rng(5).lognormal(0, 0.008, 45)
    values = np.repeat([100, 50, 46], [20, 20, 5]) * noise
    values[9] *= 0.6
    shifts = find_shifts(list(values))
    assert [shift.index for shift in shifts] == [20, 40]
    assert [shift.ratio for shift in shifts] == pytest.approx([0.5, 0.92], abs=0.015)


def test_an_old_noisy_level_does_not_hide_a_later_drop():
    rng = np.random.default_rng(7)
    levels, spreads = np.repeat([[100, 100, 95], [0.08, 0.005, 0.005]], [30, 8, 5], axis=1)
    latest = [find_shifts(list(levels * rng.lognormal(0, spreads)))[-1:] for _ in range(50)]
    assert [shift.index for each in latest for shift in each] == [38] * 50
    assert [each[0].ratio for each in latest] == pytest.approx([0.95] * 50, abs=0.015)


@pytest.mark.parametrize("nights", [8, 30, 200])
def test_noise_alone_is_rarely_a_shift(nights):
    rng = np.random.default_rng(6)
    assert sum(bool(find_shifts(list(rng.lognormal(0, 0.08, nights)))) for _ in range(200)) < 10
