"""The order in which `bench tune` tries things, and the arms that it writes."""

import pytest

from bench.errors import BenchError
from bench.jobs.arms import parse_arm
from bench.planning.candidates import Template
from bench.planning.moves import Move, combinations, next_heat, parse_variations
from bench.store.tuning import Trial

SIZES = [Move({"micro_batch": size}) for size in ("8", "12", "24", "2")]
CHECKPOINTING = Move({"gradient_checkpointing": "true"})
CURRENT = {"micro_batch": "4", "gradient_checkpointing": "false"}


def tried(move, outcome, heat=1, ratio=None):
    changes = move.changes
    return Trial(heat=heat, move=changes, settings=changes, outcome=outcome, speed_ratio=ratio)


def test_running_out_of_memory_bounds_the_micro_batch_unless_activations_are_recomputed():
    heat = next_heat([*SIZES, CHECKPOINTING], [tried(SIZES[1], "out_of_memory")], CURRENT, 9)
    both = Move(SIZES[1].changes | CHECKPOINTING.changes)
    assert heat == [SIZES[0], SIZES[3], CHECKPOINTING, both]


def test_what_gained_is_tried_again_with_the_new_best_and_what_lost_badly_never():
    won, gained, close, lost, new = (Move({key: "1"}) for key in "abcde")
    trials = [tried(won, "adopted", 1, 1.5), tried(gained, "faster", 1, 1.2)]
    trials += [tried(close, "no_gain", 1, 0.99), tried(lost, "no_gain", 1, 0.5)]
    moves = [won, gained, close, lost, new]
    assert next_heat(moves, trials, {"a": "1"}, 9) == [gained, new, close]
    trials += [tried(move, "no_gain", 2, 1.0) for move in (gained, new, close)]
    assert next_heat(moves, trials, {"a": "1"}, 9) == []


def test_a_slow_starter_comes_last_and_alone():
    compiling = Move({"compile": "true"}, alone=True, last=True)
    assert next_heat([compiling, SIZES[0]], [], CURRENT, 4) == [SIZES[0]]
    assert next_heat([compiling, SIZES[0]], [tried(SIZES[0], "no_gain")], CURRENT, 4) == [compiling]


def test_placeholders_are_filled_and_other_braces_stay():
    text = """script:run="python t.py --n {n} --json '{n: 1}' {other}",env.A={n}"""
    template = Template(text, parse_arm(text), parse_variations(["n=0, 2,4", "unused=1"]))
    assert template.written({}) == text.replace("{n}", "0")
    assert template.with_changes({"n": "4"}, "x").env == {"A": "4"}


@pytest.mark.parametrize("text", ["n", "n=", "n=1,,2", 'n="1"'])
def test_a_bad_vary_is_refused(text):
    with pytest.raises(BenchError, match="KEY=A,B,C"):
        parse_variations([text])


def test_too_many_combinations_are_refused_before_they_are_made():
    with pytest.raises(BenchError, match="the limit is 256"):
        combinations({str(key): "abc" for key in range(40)})
