"""What is said of a resumed run, on made-up states and on a real script."""

import json
import shlex
import sys
from dataclasses import replace

import pytest

from bench.parity.resuming import Checkpoint, Step, Training, judge
from bench.wire.resuming import TrainingState
from tests.commands import ROOT, bench, invoke
from tests.scripts.variants import written

NEXT, LAST = 11, 30
EXAMPLE = ROOT / "examples/scripts/resumable.py"


def step(number, loss_factor=1.0, **changes):
    sketch = [float(number), 1.0, -1.0]
    weights = dict.fromkeys(("embedding.weight", "head.weight", "head.bias"), sketch)
    state = TrainingState(
        weights,
        sketch,
        [number - 1],
        [0.1 / number],
        [number],
        [str(number)],
        sketch,
        {"m": sketch},
    )
    state.rows.append(-number)
    state.settings, state.generators = [{"weight_decay": 0.1}], {"numpy": str(number)}
    return Step([replace(state, **changes)], loss_factor / number)


def judged(change=lambda _: {}, first=NEXT, last=LAST):
    unbroken = Training([step(number) for number in range(1, LAST + 1)], ended_by_itself=True)
    resumed = [step(number, **change(number)) for number in range(first, last + 1)]
    return judge(unbroken, Checkpoint(NEXT, True), Training(resumed, ended_by_itself=True))


@pytest.mark.parametrize("first", [NEXT, NEXT - 2], ids=["at once", "in the background"])
def test_an_exact_resume_is_identical_whichever_step_its_file_holds(first):
    found = judged(first=first)
    assert (found.level, found.compared_steps) == ("identical", LAST - first + 1)


def one_weight(number):
    return {"weights": step(number).first.weights | {"head.bias": [0.0, 0.0, 0.0]}}


@pytest.mark.parametrize(
    ("change", "kind", "at", "words"),
    [
        (lambda _: {"weights": step(1).first.weights}, "initial_weights", 11, "initial weights"),
        (one_weight, "initial_weights", 11, "1 of 3 parameters are not as they were saved"),
        (lambda _: {"moments": [0.0, 0.0, 0.0]}, "state", 11, "start from nothing"),
        (lambda n: {"counters": [n - NEXT]}, "state", 11, "counted 0 steps, against 10"),
        (lambda n: {"learning_rates": [0.1 / min(n, 11)]}, "learning_rate", 12, "schedule"),
        (lambda n: {"rows": step(n - 10).rows}, "sample_order", 11, "has the rows of step 1"),
        (
            lambda n: {"rows": step(n + 99 * (n > 20)).rows},
            "sample_order",
            21,
            "the sampler's epoch",
        ),
        (lambda _: {"draws": ["1"]}, "randomness", 11, "random state"),
        (lambda _: {"buffers": {"m": [1.0, 0.0, 0.0]}}, "state", 11, "m differs"),
        (lambda _: {"loss_factor": 1.01}, "unexplained", 11, "Something else"),
        (lambda _: {"loss_factor": 1.01, "generators": {"numpy": ""}}, "randomness", 11, "numpy"),
        (lambda _: {"settings": [{"weight_decay": 0.04}]}, "optimizer", 11, "0.04, against 0.1"),
        (lambda _: {"loss_scale": 65536.0}, "state", 11, "loss scaler"),
        (lambda n: one_weight(n) if n > 11 else {}, "unexplained", 12, "after equal gradients"),
        (lambda n: {"rows": [n]}, "samples", 11, "only a part of its rows"),
        (lambda n: {"rows": [n, 99], "moments": [0.0] * 3}, "state", 11, "optimizer"),  # a GAN
    ],
)
def test_what_is_lost_is_named_alone(change, kind, at, words):
    found = judged(change)
    (cause,) = found.causes
    assert (found.level, cause.kind, cause.step) == ("different", kind, at) and words in cause.text


@pytest.mark.parametrize(("last", "words"), [(25, "ends after step 25"), (40, "goes on after")])
def test_a_resumed_run_must_end_where_the_unbroken_one_does(last, words):
    (cause,) = judged(last=last).causes
    assert words in cause.text


def test_gradients_that_differ_under_equal_losses_are_no_pass():
    assert judged(lambda n: {"gradient": [1.1 * n, 1.0, -1.0]}).level == "unknown"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--script=true"], "exactly one --script"), (["--allow=writes"], "Drop --writable")],
)
def test_a_bad_request_is_refused(words, message):
    printed = invoke("check", "--script=true", "--resume", *words, code=2).output
    assert message in " ".join(printed.split())


def checked(folder, *words, code):
    done = bench("check", *words, "--json", cwd=folder, code=code)
    return json.loads(done.stdout)["comparisons"][0]


@pytest.mark.slow
def test_a_real_resume_passes_and_leaves_no_file(tmp_path):
    found = checked(tmp_path, "--script", f"{sys.executable} {EXAMPLE}", "--resume", code=0)
    assert (found["parity"], found["compared_steps"]) == ("identical", 48)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_all_five_losses_of_a_real_resume_are_named(tmp_path):
    command = shlex.join([sys.executable, str(EXAMPLE)])
    broken = f"{command} weights optimizer schedule position random"
    found = checked(tmp_path, "--script", command, "--resume-with", broken, code=1)
    kinds = {"initial_weights", "state", "learning_rate", "sample_order", "randomness"}
    assert {cause["kind"] for cause in found["causes"]} == kinds


@pytest.mark.slow
@pytest.mark.thorough
def test_a_best_model_that_is_saved_first_is_not_taken_for_the_checkpoint(tmp_path):
    best = "        step == 5 and torch.save(optimizer.state_dict(), 'best.pt')\n"
    (tmp_path / "train.py").write_text(EXAMPLE.read_text() + best)
    found = checked(tmp_path, "--script", f"{sys.executable} train.py", "--resume", code=0)
    assert found["parity"] == "identical"


@pytest.mark.slow
def test_a_script_that_saves_nothing_is_told_so(tmp_path):
    words = ["--script", written(tmp_path, "tiny", "train"), "--resume", "--set=max_steps=8"]
    assert "no checkpoint in the 8 steps" in checked(tmp_path, *words, code=3)["differences"][0]
