"""The order in which `bench tune` tries things, and the arms that it writes."""

import pytest

from bench.errors import BenchError
from bench.jobs.arms import parse_arm
from bench.planning.candidates import Template
from bench.planning.moves import Move, next_heat, parse_variations, remedy_moves, script_moves
from bench.store.tuning import StackSearch, Suggestion, Trial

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
        script_moves(parse_variations([f"key{number}=a,b,c" for number in range(40)]))


def test_linked_keys_only_ever_change_together():
    moves = script_moves(parse_variations(["batch:passes=32:1, 16:2", "loaders=0,2"]))
    assert moves[:2] == [Move({"batch": "16", "passes": "2"}), Move({"loaders": "2"})]
    pairs = {(x.changes["batch"], x.changes["passes"]) for x in moves if "batch" in x.changes}
    assert pairs == {("32", "1"), ("16", "2")}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a:b=1:2,3"], "3 needs a value for each of 2 keys"),
        (["a:b=1:2", "a=3"], "links a in more"),
    ],
)
def test_badly_linked_keys_are_refused(texts, message):
    with pytest.raises(BenchError, match=message):
        parse_variations(texts)


def test_a_winner_does_not_undo_an_earlier_one():
    origin = {"loaders": "0", "fused": "no"}
    moves = script_moves(parse_variations(["loaders=0,4", "fused=no,yes"]))
    loaders, fused = next_heat(moves, [], origin, 2, origin)
    trials = [tried(loaders, "adopted", 1, 2.0), tried(fused, "faster", 1, 1.1)]
    assert next_heat(moves, trials, origin | loaders.changes, 1, origin) == [fused]


def test_remedies_are_tried_together_and_one_that_adds_nothing_is_dropped():
    keys = "remedy.no_collect", "remedy.fused_optimizer"
    suggestions = [
        Suggestion(key=key, edits={"on": ""}, where=None, most_seconds=1, is_a_guess=False)
        for key in keys
    ]
    moves = remedy_moves(suggestions)
    (together,) = next_heat(moves, [], {}, 4)
    assert together.changes == dict.fromkeys(keys, "on")
    trials = [tried(together, "adopted", 1, 2.0)]
    without = next_heat(moves, trials, together.changes, 4)
    assert [move.changes for move in without] == [{key: "off"} for key in keys]
    trials += [tried(without[0], "no_gain", 2, 0.5), tried(without[1], "no_gain", 2, 0.999)]
    search = StackSearch.model_construct(trials=trials)
    assert (search.winner, search.gain_of(keys[0])) == ({keys[0]: "on"}, 2)


def test_a_remedy_goes_for_a_surprising_loss_only_if_that_is_repeated():
    together = Move({"remedy.no_collect": "on", "remedy.no_sync": "4"})
    without = Move({"remedy.no_collect": "off"})
    trials = [tried(together, "adopted", 1, 3.0), tried(without, "faster", 2, 1.5)]
    assert StackSearch.model_construct(trials=trials).winner == together.changes
    assert next_heat([without], trials, together.changes, 4) == [without]
    for ratio, stays in ((0.5, True), (1.4, False)):
        both = [*trials, tried(without, "no_gain", 3, ratio)]
        assert ("remedy.no_collect" in StackSearch.model_construct(trials=both).winner) == stays
        assert next_heat([without], both, together.changes, 4) == []
