"""The arithmetic and the parsing behind scripts, without launching any."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.jobs.arms import parse_arms, script_arm
from bench.observer.batches import Batches, Draw, Epoch
from bench.observer.sketch import sketch
from bench.observer.weights import match
from bench.parity.sketches import distance
from bench.planning.budget import UNKNOWN_STEPS, Cost, a_few_minutes
from tests.commands import invoke


@given(st.text(st.sampled_from("ab \"',=:\\\n{}."), min_size=1).filter(str.strip))
def test_a_command_survives_being_written_as_an_arm(command):
    assert parse_arms([script_arm(command)])[0].settings == {"run": command}


def test_scripts_are_named_after_their_files():
    commands = ["torchrun --nproc-per-node 2 a/train.py --x b.py", "python b/train.py", "./go.sh"]
    arms = parse_arms(map(script_arm, [*commands, "python -m pkg.fit --lr=1", "make"]))
    assert [arm.label for arm in arms] == ["train.py", "train.py#2", "go.sh", "pkg.fit", "make"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--script", "train.py"], "Write python train.py"),
        (["--script", "true", "--set", "max_steps=0"], "max_steps cannot be '0'"),
        (["--script", "true", "--set", "learning_rate=1"], "--set takes only hang_seconds, max_"),
        (["--script", "true", "--seeds", "1,2"], "cannot seed a script"),
        (["--script", "true --nnodes 2"], "several hosts"),
        ([], "Name what to run"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    assert message in invoke("run", *words, code=2).output


@given(st.lists(st.integers(1, 9), min_size=9, max_size=30), st.integers(0, 2), st.integers(1, 3))
def test_a_step_gets_the_batches_that_it_trained_on(sizes, ahead, accumulation):
    batches, epoch, steps, drawn = Batches(), Epoch(None), [], 0
    for used in range(1, (len(sizes) - ahead) // accumulation * accumulation + 1):
        while drawn < used + ahead:
            batches.add(Draw(epoch, 0, sizes[drawn]))
            drawn += 1
        batches.backward()
        if used % accumulation == 0:
            steps.append(batches.end_step())
    counted = [draw.samples for step in steps for draw in batches.consumed(step)]
    assert counted == sizes[: len(steps) * accumulation]


def test_sketches_estimate_the_distance_between_two_gradients():
    generator = torch.Generator().manual_seed(0)
    a = {str(n): torch.randn(300, 100, generator=generator) for n in range(40)}
    b = {name: each + 0.01 * torch.randn(300, 100, generator=generator) for name, each in a.items()}
    first, second, negated = (
        {k: sketch(v * s) for k, v in x.items()} for x, s in ((a, 1), (b, 1), (a, -1))
    )
    assert distance(first, second) == pytest.approx(0.01, rel=0.3)
    assert distance(first, negated) == pytest.approx(2, rel=0.3)


def test_parameters_are_matched_by_name_before_order():
    theirs = {"a.weight": (2, 2), "b.weight": (2, 2)}
    by_end = {"net.b.weight": "b.weight", "net.a.weight": "a.weight"}
    assert match(dict.fromkeys(by_end, (2, 2)), theirs) == (by_end, False)
    assert match({"0": (2, 2), "1": (2, 2)}, theirs) == ({"0": "a.weight", "1": "b.weight"}, True)
    assert match({"a.weight": (2, 3), "b.weight": (2, 2)}, theirs) == (
        {"b.weight": "b.weight"},
        False,
    )


def test_the_default_length_is_minutes_and_is_never_refused():
    assert a_few_minutes(Cost(10, 0.5, 0), UNKNOWN_STEPS, None) == (6, 56)
    assert a_few_minutes(Cost(600, 5, 0), UNKNOWN_STEPS, None) == (3, 20)
    assert a_few_minutes(Cost(1, 0.001, 0), 50, 2) == (2, 50)
