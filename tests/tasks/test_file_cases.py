"""Files in the shapes that public ones have. The right values are model-labelled."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.tasks.causal_lm import rows as chats
from bench.tasks.causal_lm.examples import Encoder
from bench.tasks.classification import rows as labelled
from bench.tasks.own import IGNORED
from tests.commands import ROOT, invoke
from tests.logs import from_text, imported

DATA, LOGS = (ROOT / "tests/fixtures/file-cases" / name for name in ("data", "logs"))
COLUMNS = dict.fromkeys(labelled.COLUMN_KEYS, "auto")
TEMPLATE = (
    "TOOLS{% for m in messages %}{{ m.role }}:{{ m.content }}CALLS;{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WITHOUT_TOOLS = TEMPLATE.replace("TOOLS", "").replace("CALLS", "")
WITH_TOOLS = TEMPLATE.replace("TOOLS", "{{ tools | tojson }}").replace(
    "CALLS", "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
)


def learned(name, template=WITHOUT_TOOLS):
    letters = {letter: n for n, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    examples = Encoder(tokenizer, template, {}, 999).examples(chats.read(str(DATA / name)))
    return [tokenizer.decode([x for x in each.label if x != IGNORED]) for each in examples]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("chat-weight-zero.jsonl", ["Seven.;"]),
        ("chat-content-parts.jsonl", ["Copper.;"]),
        ("sharegpt.json", ["Copper.;"]),
        ("alpaca.json", ["Copper.;", "Chat;"]),
    ],
)
def test_only_the_answers_are_learned(name, answers):
    assert learned(name) == answers


def test_tool_calls_are_learned_or_refused_but_never_dropped():
    assert learned("chat-tool-calls.jsonl", WITH_TOOLS) == ["set_lamp;"] * 2
    with pytest.raises(BenchError, match="line 1: the model's chat template drops its tool_calls"):
        learned("chat-tool-calls.jsonl")


@pytest.mark.parametrize(("name", "count"), [("labels-nfd.csv", 120), ("labels-title-rows.csv", 4)])
def test_a_table_has_two_classes(name, count):
    assert len(labelled.read(DATA / name, COLUMNS)) == count
    assert len(labelled.classes(DATA / name, COLUMNS)) == 2


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("labels-ref-error.csv", ("", ""), "row 43: the label is #REF!"),
        ("labels-ref-error.csv", ("#REF!", "#DIV/0!"), "row 43: the label is #DIV/0!"),
        ("labels-ref-error.csv", ("#REF!", "x" * 10**6), "1,000,000 characters"),
        ("labels-total-row.csv", ("", ""), "row 122: .* a row of totals"),
        ("labels-total-row.csv", ("Total", "Summe"), "row 122: .* a row of totals"),
    ],
    ids=["reference", "division", "huge", "total", "German total"],
)
def test_what_is_no_class_is_refused(tmp_path, name, change, words):
    (tmp_path / name).write_text((DATA / name).read_text().replace(*change))
    with pytest.raises(BenchError, match=words):
        labelled.read(tmp_path / name, COLUMNS)


def test_a_job_file_is_told_its_real_fault(tmp_path):
    with pytest.raises(BenchError, match="A backslash needs single quotes"):
        read_job(str(DATA / "job-winpath.toml"))
    (deep := tmp_path / "deep.toml").write_text("a" + ".a" * 100_000 + " = 1")
    with pytest.raises(BenchError, match="more than 100 parts"):
        read_job(str(deep))


REFUSALS = {"steps-error-cell.csv": "not a number", "two-writers.jsonl": "two launches"}


@pytest.mark.parametrize(
    "case", json.loads((LOGS / "expected.json").read_text()), ids=lambda case: case["file"]
)
def test_a_log_gives_its_right_values_or_names_the_cause(case, tmp_path):
    if words := REFUSALS.get(case["file"]):
        assert words in invoke("import", LOGS / case["file"], "--out", tmp_path, code=2).output
        return
    (run,) = imported(LOGS / case["file"])
    run |= {"runs": 1, "quality.val_loss": (run["quality"] or {}).get("val_loss")}
    assert {key: run[key] for key in case["expected"]} == case["expected"]


def test_dlloggers_closing_loss_is_the_final_one():
    line = 'DLLL {{"timestamp": "{}", "type": "LOG", "step": {}, "data": {{{}}}}}\n'
    text = "".join(line.format(1.7e9 + n, f"[0, {n}]", f'"step_loss": {9 - n}') for n in (1, 2, 3))
    text += line.format(1.7e9 + 4, "[]", '"training_sequences_per_second": 8.0, "final_loss": 5.5')
    assert [(run["steps"], run["final_loss"]) for run in from_text(text)] == [(3, 5.5)]
