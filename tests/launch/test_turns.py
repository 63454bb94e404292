"""The length of turns, with runs whose clocks are simulated."""

import io

from rich.console import Console

from bench.collect.progress import Display
from bench.launch.live_run import LiveRun
from bench.launch.turns import TimedTurns, drive


class Simulated(LiveRun):
    def __init__(self, folder, step_seconds, stalls=()):
        super().__init__(folder.name, folder)
        self.last_step, self.turns = 1000, []
        self._step_seconds, self._stalls, self._seconds = step_seconds, stalls, 0.0

    @property
    def seconds(self):
        return self._seconds

    def start(self, tick):
        self._seconds += 30

    def progress(self):
        return self.follower.progress(self.title, "training", None)

    def train(self, steps, tick):
        steps = min(steps, self.last_step - self.steps_done)
        self._seconds += steps * self._step_seconds + (60 if len(self.turns) in self._stalls else 0)
        self.steps_done += steps
        self.turns.append(steps)


def turns_taken(turns, *runs):
    drive(runs, turns, Display(Console(file=io.StringIO())))
    return [run.turns for run in runs]


def test_turns_follow_the_quickest_runs_pace_and_not_a_slow_probes(tmp_path):
    runs = Simulated(tmp_path / "slow", 0.2), Simulated(tmp_path / "quick", 0.1)
    slow, quick = turns_taken(TimedTurns(2.0, guessed_step_seconds=1.5), *runs)
    assert slow == quick == [1, 8, *[20] * 49, 11]


def test_a_stall_shortens_only_the_next_turn_and_none_exceeds_the_limit(tmp_path):
    run = Simulated(tmp_path, 0.001, stalls=[1])
    assert turns_taken(TimedTurns(2.0, 0.001, most_steps=250), run) == [[250, 250, 125, 250, 125]]


def test_a_fixed_length_stays(tmp_path):
    assert turns_taken(400, Simulated(tmp_path, 0.1)) == [[400, 400, 200]]
