"""Which repeats a budget buys, on a simulated clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench.experiment import scheduling
from bench.planning.budget import Cost
from bench.store.schema import AutoRepeat, ExperimentRecord
from tests.made_up import HOST

JOB_STEPS = 80
COST = Cost(overhead_seconds=20, step_seconds=0.8, evaluation_seconds=4, scoring_seconds=4)


class Simulated:
    """An experiment whose repeats take what `cost` says, after probes that said `estimate`."""

    def __init__(self, folder, seconds, cost=COST, estimate=None, repeats=None, auto=None):
        self.folder, self.true_cost, self.estimate = folder, cost, estimate or cost
        self.plan = SimpleNamespace(budget_seconds=seconds, repeats=repeats, auto=auto, arms=[])
        fields = {"id": "e", "created": "", "job": "j", "mode": "lockstep", "host": HOST}
        self.record = ExperimentRecord(**fields, repeats=repeats or 0, arms=[], auto=auto)
        self.display, self.probes = SimpleNamespace(say=print), {"a": []}
        self.now, self.trained, self.scored = 0.0, [], []

    def probe(self, labels): ...

    def fall_back_if_too_large(self): ...

    def cost(self):
        return self.estimate, JOB_STEPS

    def update(self, **changes):
        self.record = self.record.model_copy(update=changes)

    def run_repeat(self, repeat, deadline):
        assert repeat == len(self.trained) + 1
        steps = self.record.steps_of(repeat) or JOB_STEPS
        self.trained.append(steps)
        self.now += self.true_cost.unscored(steps)
        if self.true_cost.scoring_seconds and (
            steps == JOB_STEPS or repeat in self.record.scored_steps
        ):
            self.scored.append(steps)
            self.now += self.true_cost.scoring_seconds


@pytest.fixture
def run(tmp_path, monkeypatch):
    def never_settled(record, _):
        return ["a", "b"] if record.repeats < record.auto.most and record.seconds_left else []

    def run(seconds, speed_only=False, **settings):
        experiment = Simulated(tmp_path, seconds, **settings)
        monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: experiment.now))
        monkeypatch.setattr(scheduling, "unsettled", never_settled)
        monkeypatch.setattr(scheduling.budget, "measured_cost", lambda *_: experiment.true_cost)
        scheduling.Schedule(experiment).run(speed_only)
        return experiment

    return run


@pytest.mark.parametrize("auto", [None, AutoRepeat()], ids=["fitted", "auto"])
def test_every_budget_is_kept_and_used_and_gives_scores(run, auto):
    for seconds in range(30, 600, 7):
        done = run(seconds, auto=auto)
        assert 0.5 * seconds < done.now <= seconds
        assert (done.scored[0] == JOB_STEPS) == (COST.whole(JOB_STEPS) <= 0.95 * seconds)


def test_a_number_of_repeats_is_kept_beside_the_whole_job(run):
    done = run(220, repeats=6)
    assert (len(done.trained), done.scored) == (6, [JOB_STEPS])
    assert done.now <= 220


@pytest.mark.parametrize("auto", [None, AutoRepeat()], ids=["fitted", "auto"])
def test_the_whole_job_is_trained_after_all_if_the_probes_were_slow(run, auto):
    done = run(270, estimate=replace(COST, step_seconds=4), auto=auto)
    assert done.scored[0] < done.scored[1] == JOB_STEPS
    assert len(done.trained) >= 3 and done.now <= 270


def test_workflows_that_only_time_keep_nothing_for_scores(run):
    tune = run(270, speed_only=True)
    calibrate = run(250, cost=Cost(20, 0.8, 0))
    nightly = run(270, auto=AutoRepeat(least=6, most=6, extra_seconds=1))
    for done in (tune, calibrate, nightly):
        assert (len(done.trained), done.scored) == (6, [])
        assert min(done.trained) >= 20 and done.now <= 270
    assert len(run(1, speed_only=True).trained) == 2
