import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.tasks.squad.data import Answer, Question
from bench.tasks.squad.scoring import score
from tests.commands import invoke

QUESTIONS = [
    Question("1", "", "", (Answer("The red barn", 0), Answer("barn", 0))),
    Question("2", "", "", (Answer("north of Oslo", 0),)),
    Question("3", "", "", ()),
    Question("4", "", "", ()),
]


@pytest.mark.parametrize(
    "system", ["gluonnlp-bert-large", "gluonnlp-xlnet-base", "nstats-bert-base"]
)
def test_published_scores_are_matched(data, system):
    expected = json.loads((data / "predictions/expected.json").read_text())[system]
    folder = data / "predictions" / system
    arguments = [data / "squad/dev-v2.0.json", folder / "predictions.json"]
    if (folder / "null_odds.json").exists():
        arguments += ["--null-odds", folder / "null_odds.json"]
    result = invoke("score", *arguments, "--threshold", expected["threshold"])
    assert json.loads(result.stdout) == pytest.approx(expected["published"], abs=1e-9, rel=0)


def test_known_answers():
    predictions = {"1": "a RED barn!", "2": "Oslo", "3": "", "4": "wrong"}
    odds = {"1": -3.0, "2": -2.0, "3": 4.0, "4": -1.0}
    assert score(QUESTIONS, predictions, odds, 0.0) == {
        "exact": 50.0,
        "f1": 62.5,
        "total": 4,
        "HasAns_exact": 50.0,
        "HasAns_f1": 75.0,
        "HasAns_total": 2,
        "NoAns_exact": 50.0,
        "NoAns_f1": 50.0,
        "NoAns_total": 2,
        "best_exact": 75.0,
        "best_exact_thresh": -3.0,
        "best_f1": 87.5,
        "best_f1_thresh": -2.0,
    }


@given(
    st.lists(st.sampled_from(["barn", "Oslo", "red"]), min_size=4, max_size=4),
    st.permutations(range(4)),
)
def test_the_tuned_score_is_the_best_that_any_threshold_gives(texts, odds):
    predictions, odds = dict(zip("1234", texts, strict=True)), dict(zip("1234", odds, strict=True))
    fixed = [score(QUESTIONS, predictions, odds, threshold)["f1"] for threshold in range(-1, 4)]
    assert score(QUESTIONS, predictions, odds)["best_f1"] == pytest.approx(max(fixed))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"dev-0": ""}', "479 of 480 questions have no prediction"),
        ('{"dev-0": null}', "is None"),
        ("[]", "not a JSON object"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_predictions_are_refused(tmp_path, content, message):
    (tmp_path / "p.json").write_text(content)
    assert message in invoke("score", "synthetic:dev", tmp_path / "p.json", code=2).stderr


def test_a_subset_is_scored_only_on_request(tmp_path):
    (tmp_path / "p.json").write_text('{"dev-0": "", "dev-1": ""}')
    scores = json.loads(invoke("score", "synthetic:dev", tmp_path / "p.json", "--subset").stdout)
    assert (scores["total"], scores["exact"]) == (2, 50.0)
