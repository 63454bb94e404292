"""Schedules, parameter groups, and the keys of a run's course."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis.goal import Goal
from bench.errors import BenchError
from bench.job_keys import Monitoring
from bench.jobs.calendar import Calendar
from bench.jobs.load import read_job
from bench.planning import assets
from bench.wire.events import Evaluation
from bench.wire.rank_config import RankConfig
from bench.worker import recipe


def job(**settings):
    return read_job("smoke").updated(settings, "--set").checked()


@pytest.mark.parametrize(
    ("settings", "after_warm_up"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
        ({"schedule": "cosine_with_restarts", "schedule_cycles": 2}, [1, 0.5, 1, 0.5]),
        ({"schedule": "polynomial", "schedule_power": 2}, [1, 0.75**2, 0.25, 0.25**2]),
    ],
)
@pytest.mark.parametrize("warm_up", [{"warmup_steps": "2"}, {"warmup_ratio": 0.3}])
def test_schedules_have_known_values(settings, after_warm_up, warm_up):
    order = RankConfig("", {}, "", job(**settings, **warm_up).values(), 1, "cpu", "", None, 6, 1)
    assert list(map(recipe.make_schedule(order), range(6))) == pytest.approx(
        [0, 0.5, *after_warm_up]
    )


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_parameter_follows_its_first_group(optimizer):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    groups = '[{pattern="^0", learning_rate=0.5}, {pattern="[01].weight", weight_decay=0.3}]'
    made = recipe.make_optimizer(model, job(optimizer=optimizer, parameter_groups=groups).values())
    given_to = {p: (g["lr"], g["weight_decay"]) for g in made.param_groups for p in g["params"]}
    assert [given_to[p] for p in model.parameters()] == [
        (0.5, 0.01), (0.5, 0), (1e-3, 0.3), (1e-3, 0), (1e-3, 0.01), (1e-3, 0),
    ]  # fmt: skip
    assert (type(made).__name__.lower(), made.param_groups[0]["lr"]) == (optimizer, 1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parameter_groups": "embeddings"}, "Write it like"),
        ({"parameter_groups": [{"pattern": "("}]}, "no regular expression"),
        ({"parameter_groups": [{"pattern": "a", "lr": 1}]}, "At lr"),
        ({"eval_every": "often"}, "or 'epoch'"),
        ({"patience": 2}, "Set eval_every"),
        ({"stop_at_target": True, "eval_every": 2}, "Set target_score"),
        ({"target_metric": "F1"}, "Choose from: exact, f1"),
        ({"keep_best": True, "max_eval_examples": 0}, "needs an evaluation"),
    ],
)
def test_keys_that_cannot_work_are_refused(settings, words):
    with pytest.raises(BenchError, match=words):
        job(**settings)


@pytest.mark.slow
def test_a_group_that_matches_nothing_is_refused():
    with pytest.raises(BenchError, match=r"'embedings' matches no parameter.*bert\.embeddings"):
        assets.prepare(job(parameter_groups=[{"pattern": "embedings"}]))


@pytest.mark.slow
def test_a_misspelt_lora_target_is_refused_before_any_launch():
    with pytest.raises(BenchError, match=r"no layer 'qeury'.*query"):
        assets.prepare(job(lora_rank=2, lora_targets="qeury"))


@given(st.integers(1, 90), st.integers(1, 40), st.integers(0, 7), st.integers(1, 9))
def test_turns_end_at_every_epoch_and_every_checkpoint(samples, batch, every, turn):
    calendar = Calendar(
        Monitoring(eval_every="epoch", checkpoint_every=every), samples, batch, True
    )
    ends = [0]
    while ends[-1] < 30:
        ends.append(ends[-1] + calendar.steps_until_due(ends[-1], turn))
    epochs = {n for n in range(1, 31) if n * batch // samples > (n - 1) * batch // samples}
    assert epochs | {n for n in range(1, 31) if every and n % every == 0} <= set(ends)
    assert calendar.evaluations(30) == len(epochs | {30})


@pytest.mark.parametrize(("way", "sign"), [("higher", 1), ("lower", -1)])
def test_a_goal_goes_by_its_scores_direction(way, sign):
    values = [math.nan, 1, 3, 3, 2]
    seen = [Evaluation(step=n, scores={"s": sign * value}) for n, value in enumerate(values, 1)]
    goal = Goal.of({"target_score": sign * 2, "patience": 2}, {"s": way})
    assert (goal.reached(seen).step, goal.best(seen).step, goal.reached(seen[:2])) == (3, 3, None)
    assert (goal.stop(seen[:4]), goal.stop(seen)) == (None, "patience")
    assert (
        Goal.of({"target_score": sign, "stop_at_target": True}, {"s": way}).stop(seen) == "target"
    )
