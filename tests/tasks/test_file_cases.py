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


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, ANSWERED = said("user", "Hi"), said("assistant", "Yo")
TURNS = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]


def one_row(folder, row):
    (file := folder / "rows.jsonl").write_text(json.dumps(row))
    return file


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "Hi", "output": "Yo", "text": "Task: Hi Answer: Yo"}, ["Hi", "Yo"]),
        ({"instruction": "Hi", "context": "Ann", "response": "Yo"}, ["Hi\n\nAnn", "Yo"]),
        ({"instruction": "Hi", "output": "Yo", "system_prompt": "Be"}, ["Be", "Hi", "Yo"]),
        ({"prompt": "Hi", "completion": "Yo", "system": "Be", "label": True}, ["Be", "Hi", "Yo"]),
        ({"messages": [ASKED, ANSWERED], "system": "Be"}, ["Be", "Hi", "Yo"]),
        ({"messages": [ASKED, ANSWERED], "chosen": "Yo", "images": []}, ["Hi", "Yo"]),
        (
            {"messages": [ASKED, said("assistant", "No", masked=True), ASKED, ANSWERED]},
            ["Hi", "No", "Hi", "Yo"],
        ),
    ],
)
def test_no_column_that_belongs_to_the_prompt_is_lost(tmp_path, row, texts):
    (read,) = chats.read(str(file := one_row(tmp_path, row)))
    assert [message["content"] for message in read.messages] == texts
    assert learned(file) == ["Yo;"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Hi", "completion": "No", "label": False}, "an answer to avoid"),
        ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, "preference data"),
        ({"conversations": [*TURNS, TURNS[0]], "chosen": TURNS[1]}, "preference data"),
        ({"conversations": TURNS, "image": "cat.png"}, "only on text"),
        ({"messages": [ASKED, ANSWERED | {"reasoning_content": "Hm"}]}, "drops its reasoning"),
        ({"messages": [ASKED, said("assistant", None, function_call={"name": "f"})]}, "drops its"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(tmp_path, row, words):
    with pytest.raises(BenchError, match=words):
        learned(one_row(tmp_path, row))


def table(folder, labels, extra=""):
    rows = "".join(f"review {n};{label}\n" for n, label in enumerate(labels * 30))
    (file := folder / "table.csv").write_text(f"text;label\n{rows}{extra}{rows}")
    return file


@pytest.mark.parametrize(
    ("labels", "extra", "classes"),
    [
        (["bad", "good"], "text;label\n", ["bad", "good"]),
        (["so so", "so\xa0so", "good\u200b", "good"], "", ["good", "so so"]),
        (["0", "1", "1,0", "0,00"], "", ["0", "1"]),
        (["C", "C#", "C++", "c"], "", ["C", "C#", "C++", "c"]),
        (["#ai", "#ML"], "", ["#ML", "#ai"]),
    ],
)
def test_what_nobody_can_see_makes_no_class(tmp_path, labels, extra, classes):
    assert labelled.classes(table(tmp_path, labels, extra), COLUMNS) == classes


@pytest.mark.parametrize(
    ("labels", "odd", "words"),
    [
        (["bad", "good"], "#NV", "spreadsheet's error"),
        (["bad", "good"], "#¡VALOR!", "spreadsheet's error"),
        (["bad", "good"], "good.", "only in case, spacing or a full stop"),
        (["bad", "good"], "\uff47\uff4f\uff4f\uff44", "only in case"),
        (["0", "1"], "30", "subtotal"),
    ],
)
def test_a_slip_in_the_middle_of_a_table_is_named_with_its_row(tmp_path, labels, odd, words):
    with pytest.raises(BenchError, match=f"row 62: .*{words}"):
        labelled.read(table(tmp_path, labels, f"books;{odd}\n"), COLUMNS)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (r'data.train = "data\train.jsonl"', "A backslash needs single quotes"),
        ("model = \u201cbert\u201d", "left double quotation mark"),
        ("epochs\xa0= 2", "no-break space"),
        ('base = ""', "neither a job file nor a built-in job"),
    ],
)
def test_a_job_file_is_told_what_cannot_be_seen_in_it(tmp_path, line, words):
    (file := tmp_path / "job.toml").write_text(f"seed = 1\n{line}\n")
    with pytest.raises(BenchError, match=words):
        read_job(str(file))


def test_dlloggers_summary_of_an_epoch_is_no_step():
    line = 'DLLL {{"timestamp": "{}", "type": "LOG", "step": {}, "data": {{"train.loss": 2}}}}\n'
    steps = [step for epoch in range(3) for step in ([epoch, 10], [epoch, 20], [epoch])]
    text = "".join(line.format(1.7e9 + n, step) for n, step in enumerate(steps))
    assert [run["steps"] for run in from_text(text)] == [60]


def test_a_line_that_is_not_json_is_named():
    text = "".join(f'{{"step": {n}, "loss": {9 - n}{"," * (n == 3)}}}\n' for n in (1, 2, 3))
    (run,) = from_text(text)
    assert "Lines that are not JSON are left out, first 3." in run["warnings"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "".join(f"iter {n // 2}: loss {n % 2}.{n}, time 9ms\n" for n in range(20)),
            "two launches wrote it",
        ),
        ("step,loss,elapsed\n1,3,1\n2,2,2\nstep,elapsed,loss\n3,3,1\n", "Split it at the header"),
    ],
    ids=["in step", "another header"],
)
def test_two_launches_in_one_log_are_never_mixed(tmp_path, text, words):
    (file := tmp_path / "train.log").write_text(text)
    assert words in invoke("import", file, "--out", tmp_path / "results", code=2).output


def test_two_pipeline_stages_are_one_launch():
    line = "[rank{}]:[titan] 2025-08-04 10:00:{:02},000 - INFO - step: {} loss: {} memory: 9\n"
    stages = [(rank, n, loss) for n in range(1, 11) for rank, loss in ((0, -4.0), (7, 20.0 - n))]
    (run,) = from_text("".join(line.format(rank, n, n, loss) for rank, n, loss in stages))
    assert (run["steps"], run["final_loss"]) == (10, 10.0)
    assert "several rows" not in str(run["warnings"])
