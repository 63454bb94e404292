"""Tests every importer on files as people really save them, and on damaged ones."""

import gzip
import re

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.cli import main
from bench.importers import cleaning
from tests.logs import figures, from_text

REAL = [
    "comparison-2020/roberta-large-both-stacks.txt",
    "gluonnlp/bert-large-squad2.log",
    "hf-trainer/multi-eval-sets.json",
    "mlperf/bert-habana-hls1.txt",
    "torchdistill/kd-resnet18.log",
]
MADE_UP = {
    "trainer console": (
        "  0%|          | 0/40 [00:00<?, ?it/s]\n 50%|█████     | 20/40 [00:10<00:10,  2.00it/s]\n"
        "{'loss': 0.9, 'learning_rate': 1e-05, 'epoch': 1.0}\n"
        "100%|██████████| 40/40 [00:20<00:00,  2.00it/s]\n"
        "{'loss': 0.5, 'learning_rate': 0.0, 'epoch': 2.0}\n"
        "{'train_runtime': 20.0, 'train_samples_per_second': 16.0, 'train_steps_per_second': 2.0, "
        "'train_loss': 0.7, 'epoch': 2.0}\n"
        "***** eval metrics *****\n  eval_exact_match = 70.5\n  eval_f1          = 80.25\n"
    ),
    "results": '{\n "eval_exact": 70.5,\n "eval_f1": 80.25,\n "train_runtime": 20.5\n}\n',
    "csv": "step,elapsed_seconds,loss,samples\n1,0.5,2.25,8\n2,1.0,1.5,8\n3,1.5,0.75,8\n",
    "simpletransformers": "global_step,mcc,train_loss,eval_loss\n9,0.5,0.75,0.5\n18,0.6,0.25,0.4\n",
}


def each_line(form):
    return lambda text: "".join(form.format(line) + "\n" for line in text.splitlines())


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "stray byte": lambda text: b"caf\xe9 log\n" + text.encode(),
    "colours": lambda text: re.sub(r"\d+\.\d+|INFO", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "torchrun": each_line("[rank0]: {}"),
    "mpirun": each_line("[1,0]<stdout>:{}"),
    "srun": each_line(" 0: {}"),
    "github": each_line("2026-01-02T03:04:05.6789012Z {}"),
    "jenkins and torchrun": each_line("[2026-01-02T03:04:05.678Z] [default0]:{}"),
    "table bars": each_line("| {} | |"),
    "lost line breaks": lambda text: text.replace("\n", " "),
    "cut-off last line": lambda text: text + text.splitlines()[-1][:4],
}


@pytest.fixture(scope="module", params=[*REAL, *MADE_UP])
def log(request):
    name = request.param
    text = MADE_UP.get(name) or (request.getfixturevalue("data") / "logs" / name).read_text()
    return text, figures(from_text(text))


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_what_the_clean_file_gives(log, form):
    text, clean = log
    if form == "lost line breaks" and clean[0]["log_format"].startswith("CSV"):
        text = text.replace("\n", "\n\n")  # a table is its lines
        assert figures(from_text(text)) == clean
    else:
        assert figures(from_text(FORMS[form](text))) == clean


def test_where_the_stream_is_cut_into_pieces_does_not_matter(log, monkeypatch):
    monkeypatch.setattr(cleaning, "_CHUNK", 997)
    assert figures(from_text(log[0])) == log[1]


NUMBERS = st.sampled_from(["NaN", "inf", "-Infinity", "0", "-1", "1e999", "9" * 15, "9" * 400, ""])


@settings(max_examples=40)
@given(st.randoms(use_true_random=False), st.lists(NUMBERS, max_size=30), st.floats(0, 1.5))
def test_damage_gives_a_result_or_a_clear_error(log, tmp_path_factory, rng, numbers, kept):
    lines = log[0].splitlines(keepends=True)
    lines = lines[:70] + lines[70:][-70:] if len(lines) < 1000 else lines[300:360] + lines[553:700]
    for number in numbers:
        at, other = rng.randrange(len(lines)), rng.randrange(len(lines))
        lines[at] = rng.choice(
            [
                "",
                lines[other],
                lines[at][: rng.randint(0, len(lines[at]))],
                re.sub(r"\d+(\.\d+)?", lambda m, n=number: rng.choice([m[0], m[0], n]), lines[at]),
            ]
        )
    text, folder = "".join(lines), tmp_path_factory.mktemp("damaged")
    (folder / "log").write_text(text[: int(kept * len(text))])
    arguments = ["import", str(folder / "log"), "--out", str(folder / "out")]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code in (0, 2)
    assert (folder / "out").exists() == (result.exit_code == 0)
    assert result.exit_code == 0 or str(folder / "log") in result.stderr
