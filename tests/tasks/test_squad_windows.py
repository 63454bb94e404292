from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from bench.jobs.load import read_job
from bench.planning import assets, models
from bench.tasks.squad import decoding
from bench.tasks.squad.data import Answer, Question, read_questions
from bench.tasks.squad.features import Shape, window_starts, write_windows
from bench.tasks.squad.task import Squad
from bench.tasks.squad.training import SquadWorkload
from bench.tasks.squad.windows import Windows
from tests.made_up import JOB

BERT, ROBERTA = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilroberta-base"


@pytest.fixture(scope="module", params=[BERT, pytest.param(ROBERTA, marks=pytest.mark.slow)])
def model_dir(request):
    return models.initial_state(request.param, Squad().head(JOB), 42).folder


def windows_of(questions, model_dir, shape, tmp_path):
    write_windows(questions, model_dir, shape, tmp_path / "windows")
    return Windows(tmp_path / "windows")


def decode_labels(windows, questions):
    """Give the decoder logits that peak at each answerable window's label."""
    indices = np.flatnonzero(windows.rows["start"])
    rows, width = windows.rows[indices], windows.lengths(indices).max()
    logits = tuple(np.eye(width, dtype=np.float32)[rows[side]] for side in ("start", "end"))
    for span in decoding.best_spans(windows, indices, logits, 20, width):
        question = questions[windows.rows["question"][span["window"]]]
        yield question, windows.characters(span["window"], span["start"], span["end"])


@pytest.mark.parametrize("shape", [Shape(512, 128, 64), Shape(128, 32, 24)], ids=["512", "128"])
def test_every_answerable_training_window_decodes_back_to_its_answer(
    data, model_dir, shape, tmp_path
):
    questions = read_questions(data / "squad/train-v2.0-first10.json")
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.no_truncation()
    found, inexact = set(), set()
    for question, chars in decode_labels(
        windows_of(questions, model_dir, shape, tmp_path), questions
    ):
        answer = question.answers[0]
        start, end = answer.start, answer.start + len(answer.text)
        found.add(question.id)
        if question.context[chars] != answer.text:
            # Only where the answer starts or ends inside a token: then no span can be exact, and
            # this must be the smallest one around it.
            offsets = tokenizer.encode(question.context, add_special_tokens=False).offsets
            assert chars.start == max(first for first, _ in offsets if first <= start)
            assert chars.stop == min(last for _, last in offsets if last >= end)
            inexact.add(question.id)
    assert found == {question.id for question in questions if question.answers}
    assert len(inexact) < 0.03 * len(found)
    print(f"{len(inexact)} of {len(found)} answers start or end inside a token")


def test_a_window_is_what_the_tokenizer_makes_of_the_pair(data, model_dir, tmp_path):
    questions = read_questions(data / "squad/dev-v2.0.json")[:40]
    windows_of(questions, model_dir, Shape(512, 128, 64), tmp_path)
    workload = SquadWorkload(tmp_path / "windows", {})
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    for index, question in enumerate(questions):
        pair = tokenizer.encode(question.text.strip(), question.context)
        inputs = workload.collate(np.array([index]), len(pair)).inputs
        assert inputs["input_ids"][0].tolist() == pair.ids
        assert inputs.get("token_type_ids", torch.zeros(1, len(pair)))[0].tolist() == pair.type_ids


def test_extra_spaces_cjk_and_spelled_out_special_tokens(model_dir, tmp_path):
    context = "It  is   called 東京 in </s> or [SEP]  Japan."
    answers = ["東京", "called", "Japan", "It"]
    questions = [Question(a, "What?", context, (Answer(a, context.index(a)),)) for a in answers]
    windows = windows_of(questions, model_dir, Shape(64, 16, 8), tmp_path)
    assert [context[chars] for _, chars in decode_labels(windows, questions)] == answers
    assert windows.template.suffix[0] not in windows.tokens["id"]


@given(st.integers(0, 900), st.integers(1, 400), st.integers(1, 600))
def test_windows_cover_every_token_and_none_is_spare(length, room, stride):
    starts = list(window_starts(length, room, stride))
    assert {token for start in starts for token in range(start, start + room)} >= set(range(length))
    assert starts[0] == 0
    assert len(starts) == 1 or starts[-2] + room < length


def test_decoding_picks_the_best_valid_span_across_windows(model_dir, tmp_path):
    context = "one two three four five six seven eight"
    questions = [Question("q", "what", context, ()), Question("empty", "what", "", ())]
    special = windows_of(questions, model_dir, Shape(64, 4, 1), tmp_path).template.special_tokens
    write_windows(questions, model_dir, Shape(special + 5, 4, 1), tmp_path / "short")
    windows, indices = Windows(tmp_path / "short"), np.arange(3)
    first = windows.context_starts(indices)[0]
    start, end = np.zeros((2, 3, 20), np.float32)
    start[0, 1] = end[0, 1] = start[1, 15] = end[1, 15] = 50  # the question, and padding
    start[0, first], end[0, first + 3] = 4, 4.5  # too long
    start[1, first + 1], end[1, first + 2], end[1, first] = 3, 2, 4  # the higher end comes before
    start[:, 0] = [7, 6, 0]
    spans = decoding.best_spans(windows, indices, (start, end), 20, 3)
    assert decoding.answers(windows, spans[::-1], [context, ""]) == [
        ("six seven", 1.0),
        ("", decoding.NO_SPAN_ODDS),
    ]
    for wrong in (spans[1:], np.concatenate([spans, spans[:1]])):
        with pytest.raises(ValueError, match="lost or doubled"):
            decoding.answers(windows, wrong, [context, ""])


def test_padding_does_not_change_the_loss():
    job = read_job("smoke").checked()
    workload, indices = SquadWorkload(assets.prepare(job).train.folder, {}), np.arange(6)
    logits = torch.randn(2, 6, 128, generator=torch.Generator().manual_seed(0))
    losses = [
        workload.loss(
            SimpleNamespace(start_logits=logits[0, :, :width], end_logits=logits[1, :, :width]),
            workload.collate(indices, width),
        ).item()
        for width in (workload.lengths(indices).max(), 128)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_windows_are_cached_by_content_not_by_name(data, tmp_path):
    def prepared(path, **changes):
        settings = {"data.eval": str(path), "max_steps": 0, "max_eval_examples": 20, **changes}
        return assets.prepare(read_job("smoke").updated(settings, "test").checked()).eval

    original = data / "squad/train-v2.0-first10.json"
    (tmp_path / "copy").write_text(original.read_text(), encoding="utf-16")
    assert prepared(original) == prepared(tmp_path / "copy")
    assert prepared(original).folder != prepared(original, doc_stride=16).folder
    assert prepared(original).digest != prepared(original, max_eval_examples=21).digest
