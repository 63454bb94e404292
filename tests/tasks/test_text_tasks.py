"""Tests how classification and users' own tasks read, store and score examples."""

import csv
import gzip
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.planning import models
from bench.tasks.classification import rows, scoring
from bench.tasks.load import load_task
from bench.tasks.own import IGNORED, Example
from bench.tasks.protocol import Head
from bench.tasks.text import sources
from bench.tasks.text.examples import Examples, write_examples
from bench.worker import initial_state
from tests.made_up import JOB

AUTO = dict.fromkeys(rows.COLUMN_KEYS, "auto")
PAIRS = [
    {"idx": 0, "sentence1": 'He said "no", twice.', "sentence2": "Ça va; 你好", "label": 1},
    {"idx": 1, "sentence1": "Two\nlines", "sentence2": "NA", "label": 0},
]


def write_delimited(path, encoding="utf-8", **form):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(PAIRS[0]), **form)
        writer.writeheader()
        writer.writerows(PAIRS)


WRITERS = {
    "csv": write_delimited,
    "excel": lambda path: write_delimited(path, "utf-8-sig", delimiter=";"),
    "tsv": lambda path: write_delimited(path, "utf-16", delimiter="\t"),
    "all quoted": lambda path: write_delimited(path, delimiter="\t", quoting=csv.QUOTE_ALL),
    "lines": lambda path: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, PAIRS)).encode())
    ),
    "list": lambda path: path.write_text(json.dumps(PAIRS, indent=1)),
    "parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), path),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_pairs(tmp_path, form):
    WRITERS[form](tmp_path / "data")
    assert rows.read(tmp_path / "data", AUTO) == [
        (row["sentence1"], row["sentence2"], str(row["label"])) for row in PAIRS
    ]


@given(st.lists(st.text('ab ,;"\t\n', min_size=1).map(lambda t: f"x{t}"), min_size=1, max_size=4))
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert [row.text for row in rows.read(path, AUTO)] == texts


def test_cola_is_read_as_published_with_its_stray_quotation_marks(data, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    assert len(sources.missing("cola:dev")) == 2
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cola").symlink_to(data / "cola")
    train, dev = (rows.read(sources.path(name), AUTO) for name in sources.NAMED)
    assert (len(train), len(dev), sum(row.label == "1" for row in dev)) == (8551, 1043, 719)
    assert ('Susan whispered "Shut up".', None, "1") in train


def test_columns_by_name_or_number_and_classes_by_value(tmp_path):
    path = tmp_path / "data"
    path.write_text("10,good\n9.0,bad\n")
    numbered = AUTO | {"text_column": "2", "label_column": "1"}
    assert rows.classes(path, numbered) == ["9", "10"]
    path.write_text("Stars,Review\n10,good\n9.0,bad\n")
    named = AUTO | {"text_column": "review", "label_column": "Stars"}
    assert rows.read(path, named) == [("good", None, "10"), ("bad", None, "9")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("text,label\n", "no rows"),
        ("review,stars\ngood,1\n", "text_column cannot be told"),
        ("text,label\na, b,1\n", "line 2: it has 3 fields"),
        ('text,label\n"open,1\nb,0\n', "unexpected end of data"),
        ("text,label\na,\nb,1\n", "row 2: the label is ''"),
        ("text,label\na,-1\nb,0\nc,1\nd,2\n", "marks unlabelled rows"),
        ("text,gold_label\na,neutral\nb,-\nc,entailment\n", "marks unlabelled rows"),
        ("text,label\na,1\nb,0\n,2\n", "row 4: it has no text"),
        ("text,label\na,0.3\nb,1\n", "0.3 is no class"),
        ("text,label\na,negative\nb,good\nc,NEGATIVE\n", "row 4: the label 'NEGATIVE' .* case"),
        ("text,label\na,0\nb,n/a\nc,1\n", "row 3: the label 'n/a' .* missing value"),
        ("text,label\n" + "a,good\nb,negative\n" * 30 + "c,negatve\n", "row 62: .* spelled"),
        ("text,label\n" + "a,0\nb,1\n" * 30 + "c,yes\n", "row 62: .* are numbers"),
        ("text,label\na,1\nb,1\n", "only the label '1'"),
        ('{"text": null, "label": 1}', "row 1: the text is None"),
        ('{"text": "a", "label": 1}\n{"text": ', "line 2, is not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "data").write_text(content)
    with pytest.raises(BenchError, match=words):
        rows.classes(tmp_path / "data", AUTO)


def test_what_would_be_misread_in_silence(tmp_path):
    path, numbered = tmp_path / "data", AUTO | {"text_column": "1", "label_column": "2"}
    path.write_text('"Open\t1\nshut"\t0\n')
    assert [row.text for row in rows.read(path, numbered)] == ['"Open', 'shut"']
    path.write_text("review,sentiment\n" + "good,1\nbad,0\n" * 9)
    with pytest.raises(BenchError, match="looks like a header"):
        rows.read(path, numbered)
    with pytest.raises(BenchError, match="are one column"):
        rows.read(path, numbered | {"text_column": "2"})
    write_delimited(path)
    assert rows.read(path, AUTO | {"text_column": "sentence1"})[1].pair == "NA"


@pytest.mark.slow
def test_a_trained_head_keeps_its_classes_in_the_datas_order(tmp_path):
    source, kind = models.fetch(JOB.recipe.model), "AutoModelForSequenceClassification"
    initial_state.save(str(source), kind, {"id2label": ["yes", "no"]}, 1, str(tmp_path / "a"))
    for file in models.tokenizer_files(JOB.recipe.model):
        shutil.copy(file, tmp_path / "a")
    initial_state.save(
        str(tmp_path / "a"), kind, {"id2label": ["no", "yes"]}, 2, str(tmp_path / "b")
    )
    a, b = (load_file(tmp_path / name / "model.safetensors")["classifier.weight"] for name in "ab")
    assert (a[::-1] == b).all()


def test_scores_have_known_answers():
    # 6 true positives, 3 true negatives, 1 false positive and 2 false negatives.
    found = scoring.score([1] * 6 + [0] * 3 + [1, 0, 0], [1] * 6 + [0] * 3 + [0, 1, 1], 2)
    assert found == pytest.approx(
        {"matthews_correlation": 16 / (7 * 8 * 4 * 5) ** 0.5, "accuracy": 0.75, "f1": 0.8}
    )
    assert scoring.score([1, 1], [0, 1], 2)["matthews_correlation"] == 0
    three = scoring.score([0, 1, 1, 2], [0, 1, 2, 2], 4)
    assert three == pytest.approx({"matthews_correlation": 0.7, "accuracy": 0.75, "f1": 7 / 9})


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), max_size=30))
def test_the_matthews_correlation_is_pearsons_for_two_classes(pairs):
    said, true = np.array([(0, 0), (1, 1), *pairs]).T
    found = scoring.score(said, true, 2)["matthews_correlation"]
    assert found == pytest.approx(np.corrcoef(said, true)[0, 1], abs=1e-12)


@given(
    st.lists(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=6), min_size=1, max_size=5)
)
def test_examples_come_back_as_written_and_padded(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("packed") / "examples"
    write_examples((Example(ids, ids, weight=len(ids)) for ids in texts), 6, folder)
    examples, indices = Examples(folder), np.arange(len(texts))[::-1]
    inputs = examples.inputs(indices, 7, pad_id=5)
    assert inputs["input_ids"].tolist() == [(ids + [5] * 7)[:7] for ids in texts[::-1]]
    assert ((examples.labels(indices, 7) != IGNORED) == inputs["attention_mask"]).all()
    assert (examples.all_labels(), examples.weight(indices)) == (texts, sum(map(len, texts)))


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ([], "no examples"),
        ([Example([1, 2, 3])], "3 tokens, and max_length is 2"),
        ([Example([1], [1, 2])], "more or fewer token_labels"),
        ([Example([1]), Example([1], [1])], "other kinds of label"),
        ([Example([1], "yes")], "not a number"),
        ([Example([1], weight=0)], "weight 0"),
    ],
)
def test_an_example_that_cannot_be_trained_on_is_refused(tmp_path, examples, words):
    with pytest.raises(ValueError, match=words):
        write_examples(examples, 2, tmp_path / "examples")


OWN = """
from bench.tasks.classification.task import Classification
class Mine(Classification):
    keys = {"flavour": "plain"}
"""


def own_job(folder, code, task="mine.py:Mine", more=""):
    (folder / "mine.py").write_text(code)
    (folder / "job.toml").write_text(f'task = "{task}"\n{more}')
    return read_job(str(folder / "job.toml")).checked()


def test_an_own_task_is_found_beside_its_job_file_and_brings_its_keys(tmp_path):
    values = own_job(tmp_path, OWN, more='flavour = "hot"').values()
    assert (values["task"], values["flavour"]) == (f"{tmp_path}/mine.py:Mine", "hot")
    assert "doc_stride" not in values


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((OWN, "mine.py"), "names no class"),
        ((OWN, "mine.py:Yours"), "has no attribute 'Yours'"),
        ((OWN, "absent.py:Mine"), "FileNotFoundError"),
        (("class Mine(:",), "SyntaxError"),
        (("class Mine: pass",), "must be a subclass"),
        (("from bench.tasks.own import TextTask as Mine",), "lacks model_class, scores, examples"),
        ((OWN.replace("flavour", "seed"),), "bench has a key seed"),
        ((OWN, "mine.py:Mine", "doc_stride = 3"), "unknown key 'doc_stride'"),
    ],
)
def test_a_faulty_own_task_is_refused(tmp_path, arguments, words):
    with pytest.raises(BenchError, match=words):
        own_job(tmp_path, *arguments)


@pytest.mark.slow
def test_an_own_tasks_cached_examples_follow_the_seed(tmp_path):
    code = (
        OWN
        + """    def examples(self, path, tokenizer):
        return list(super().examples(path, tokenizer))[: self.job["seed"]]
    keys = Classification.keys
"""
    )
    (tmp_path / "d.csv").write_text("text,label\na,0\nb,1\nc,0\n")
    more = 'base = "smoke"\ndata.train = "d.csv"\ndata.eval = "d.csv"\nseed = '
    jobs = [own_job(tmp_path, code, more=more + seed) for seed in "12"]
    state = models.initial_state(JOB.recipe.model, Head("AutoModelForQuestionAnswering"), 42)
    found = [load_task(job.recipe.task).prepare(job, state.folder)[0].samples for job in jobs]
    assert found == [1, 2]
