"""Secrets are recognised in all their spellings, and never reach a log."""

import html
import json
import random
import resource
import shlex
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib import parse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import redaction
from bench.launch import logs, process
from bench.launch.log_filter import Redactor
from bench.redaction import REDACTED, hide
from tests.commands import wait_for

RANDOM = "q7Zk2LmW9xTb4RvN8cYd3HsJ6"
TOKEN = f"hf_{RANDOM}"
BAR = "\r 45%|████▌     | 450/1000 [01:02<01:16,  7.21it/s, loss=0.1234, tokens/s=9000]".encode()


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "known", set())


@pytest.mark.parametrize(
    "form",
    [
        "--comet_key {}",
        "--wandb {} --lr 1",
        "--comet-ml={}",
        "Namespace(lr=0.1, wandb='{}')",
        "--neptune-key={} --lr 1",
        "--some_vendor_key {}",
        "+logger.comet.key={}",
        "--dsn postgresql://me:{}@db:5432/runs",
        "--dsn 'host=db user=me password={} dbname=runs'",
        "host=db password = '{}' dbname=runs",
        "Server=db;Uid=me;Pwd={};Database=runs",
        "AccountName=me;AccountKey={};EndpointSuffix=x",
        "--dsn me:{}@tcp(db:3306)/runs",
        "redis://:{}@db",
        "https://{}@o1.ingest.example.org/5",
        "Namespace(lr=0.1, hub_token='{}')",
        "['train.py', '--password', '{}']",
        "wandb_api_key: {}",
        r'"{{\"api_key\": \"{}\"}}"',
        "{{'Authorization': 'Token {}'}}",
        "key=lr,token={}",
        "--opts WANDB.API_KEY {} SOLVER.LR 0.1",
        "['--opts', 'wandb.api_key', '{}']",
        "--hf_token_for_uploads {}",
        "--notify https://hooks.slack.com/services/{} --lr 1",
        "+ wandb login {}",
        "+ wandb login --relogin --host https://example.org {}",
        "| vendor_key | {} |",
        r'"{{\"api_keys\": [\"{}\"]}}"',
        "-----BEGIN PRIVATE KEY-----\n{}-----END PRIVATE KEY-----",
    ],
)
def test_a_named_secret_is_hidden_though_bench_was_never_given_it(form):
    hidden = form.format(REDACTED)
    assert hide(form.format(RANDOM)) == hide(hidden) == hidden


def test_a_trackers_own_option_may_hold_its_key_or_a_name():
    key, names = "0123456789abcdef" * 2 + "01234567", "--wandb run-3fk2ab9x0q7z --comet online"
    redaction.remember(f"python train.py --wandb {key} {names}", {})
    assert hide(f"Logging in with {key}") == f"Logging in with {REDACTED}"
    assert hide(names) == names


@pytest.mark.parametrize("secret", [RANDOM, "hunter2", RANDOM * 20])
@pytest.mark.parametrize(
    "form",
    [
        "--opts DB.PASSWORD {} SOLVER.LR 0.1",
        "--auth_token_write {} --lr 1",
        "  wandb_api_key ........ {}",
        "│ api_key     │ {} │",
        "api_key\t{}",
        "\x1b[36mapi_key\x1b[0m: {}",
        "\x1b[32m'api_key'\x1b[0m: \x1b[32m'{}'\x1b[0m",
        "\x1b[33mapi_key\x1b[0m=\x1b[1;35m{}\x1b[0m",
        "[('api_key', '{}'), ('lr', 1)]",
        "{{'api_keys': ['{}'], 'name': 'a'}}",
        "{{'HF_TOKEN_WRITE': '{}', 'secret_id': 1}}",
        "{{'password2': '{}'}}",
        "{{'api_key': b'{}'}}",
        "+ curl -u me:{} https://example.org",
        "+ curl -s -X POST --user 'me:{}' https://example.org",
    ],
)
def test_a_secret_is_hidden_in_each_layout_of_a_configuration(form, secret):
    hidden = form.format(REDACTED)
    assert hide(form.format(secret)) == hide(hidden) == hidden


def test_every_item_of_a_list_of_secrets_is_hidden():
    assert hide('{"api_keys": ["one", "two"]}') == f'{{"api_keys": ["{REDACTED}"]}}'


def test_a_command_with_a_yacs_secret_can_be_resumed():
    command = "x --opts db.password hunter2 model.text_key sentence1"
    redaction.remember(command, {})
    assert hide(command) == command.replace("hunter2", REDACTED)
    assert redaction.is_hidden_form(hide(command), command)


@pytest.mark.parametrize("cut", range(12, 39))
def test_a_known_token_is_hidden_when_it_is_wrapped_or_cut_short(cut):
    token = RANDOM + RANDOM[::-1]
    redaction.remember("", {"MY_API_KEY": token})
    assert hide(f"│ {token[:cut]}… │") == f"│ {REDACTED}… │"
    assert hide(f"is:{token[:cut]}  s.py:21\n  {token[cut:]}.") == (
        f"is:{REDACTED}  s.py:21\n  {REDACTED}."
    )
    assert hide(token[cut - 9 : cut + 6]) == REDACTED


def test_words_that_a_known_token_starts_with_are_left_alone():
    redaction.remember("", {"MY_API_KEY": f"training_cluster_{RANDOM}"})
    assert hide("training_cluster_size=8") == "training_cluster_size=8"


def test_a_secret_is_found_after_a_long_chain_of_names():
    chain = "key=a," * 2000
    assert hide(f"{chain}password=hunter2") == f"{chain}password={REDACTED}"


@pytest.mark.parametrize(
    "token",
    [
        *(start + RANDOM for start in ("hf_", "ghs_", "glpat-", "sk-", "sk-proj-", "xoxb-")),
        "AKIA" + RANDOM.upper()[:16],
        f"eyJ{RANDOM}.{RANDOM}.{RANDOM}",
    ],
)
@pytest.mark.parametrize("form", ["{}", "using {}.", "\x1b[1m{}\x1b[0m", r"'a\n{}'"])
def test_a_token_is_known_by_its_shape(token, form):
    assert hide(form.format(token)) == form.format(REDACTED)


@pytest.mark.parametrize(
    "text",
    [
        "--text_key sentence1 --sort_key length --key input_ids --reward_key eval/rougeLsum",
        "--layer_key model.layers.11.fc1 --cache_key 9f86d081884c7d659a2feaa0 --monkey banana",
        "--pad_token PAD --image_token IMG --new_token <cat> --max_tokens 100000 --hub_token=None",
        "step 5 | loss_per_token=2.31 | ms/token: 12.5 | time_token=0.25ms, pass=2 tokens=5",
        "    token = tokenizer.encode(text)  # unexpected token: identifier",
        "KeyError: 'labels'; Missing key: encoder.layer.0.attention.self.key.weight",
        "TrainingArguments(hub_token=<HUB_TOKEN>, token='', hf_device_map=auto) PWD=/home/me",
        "--wandb online --opts DATA.TEXT_KEY sentence1 MODEL.CLS_TOKEN first --hf_tokenizer gpt2",
        "  eod_token ...... EOD\n  tokens_per_batch ...... 4096\n  wandb_api_key ...... None",
        "│ pad_token │ PAD │ tokens/s │ 9000 │ token | loss\ttokens\t512\tsession_tokens=40960",
        "dict_keys(['api_key', 'lr']) ('token', 'word') {'tokens': ['a'], 'token': ['b']}",
        "Set HF_TOKEN to log in, or use `wandb login --relogin` or wandb login first",
        "--hf_token_file secrets/hf.txt --api_key_env OPENAI_API_KEY --token_budget 10B",
        "\x1b[32mloss: \x1b[1m2.31\x1b[0m tokens: 512\x1b[0m",
        "task-specificfinetuningconfiguration",
    ],
)
def test_ordinary_training_text_is_left_alone(text):
    redaction.remember(text, {"SORT_KEY": "length", "PAD_TOKEN": "banana"})
    assert hide(text) == text


def test_a_number_that_is_a_password_does_not_spoil_the_figures():
    redaction.remember("x --password 123456", {})
    assert hide("123456 gave 0.123456 and 1234567") == f"{REDACTED} gave 0.123456 and 1234567"


@given(st.text("\\'\" ,&%$/@é€\t<)", min_size=1, max_size=5), st.booleans())
def test_a_password_is_hidden_however_it_is_quoted(middle, as_one_word):
    redaction.known.clear()
    password = f"Left{middle}Right"
    words = [f"--password={password}"] if as_one_word else ["--password", password]
    redaction.remember(shlex.join(["x", *words]), {})
    ways = [str, repr, ascii, json.dumps, parse.quote, parse.quote_plus, shlex.quote, html.escape]
    for inner in ways:
        for outer in (str, repr, json.dumps, shlex.quote):
            shown = hide(outer(f"got {inner(password)}."))
            assert "Left" not in shown and "Right" not in shown
    stored = hide(shlex.join(["x", *words, "--lr", "1"]))
    assert redaction.is_hidden_form(stored, shlex.join(["x", *words, "--lr", "1"]))


@pytest.mark.parametrize("between", [b"\n", b"\r", b" "])
def test_a_secret_is_hidden_wherever_the_stream_is_cut(between):
    redaction.remember("x --password 'two words'", {})
    choose = random.Random(0)
    parts = [TOKEN.encode(), b"two words", b"api_key=" + RANDOM.encode(), b"\xff" * 40]
    text = between.join(choose.choices(parts, k=40_000))
    redactor, written, position = Redactor(), [], 0
    while position < len(text):
        size = choose.choice([1, 7, 50_000])
        written.append(redactor.feed(text[position : position + size]))
        position += size
    assert b"".join([*written, redactor.rest()]) == redaction.hide_bytes(text)


@pytest.mark.parametrize("bar", [BAR, BAR.replace(b"\r", b"\b")])
def test_output_without_newlines_takes_bounded_memory(bar):
    redactor, piece = Redactor(), bar * 1000
    tracemalloc.start()
    written = sum(len(redactor.feed(piece)) for _ in range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert written + len(redactor.rest()) == 200 * len(piece)
    assert peak < 4 * 2**20


def started(code, log):
    with logs.open_log(log) as output:
        return process.start([sys.executable, "-uSc", code], output)


def test_a_running_program_has_no_secret_in_its_log_and_its_last_words_are_quoted(tmp_path):
    redaction.remember("", {"DB_PASSWORD": r"back\slash"})
    log = tmp_path / "log"
    code = rf"import time; print(['back\\slash'], '{TOKEN}'); print('Go?', end=''); time.sleep(99)"
    child = started(code, log)
    try:
        wait_for(lambda: process.last_lines(log, 1) == "Go?", 30)
        assert log.read_text() == f"['{REDACTED}'] {REDACTED}\n"
    finally:
        process.kill(child)
    logs.catch_up(log)
    assert log.read_text().endswith("\nGo?")


def test_a_log_that_cannot_be_written_does_not_stop_the_program(tmp_path):
    log = tmp_path / "log"
    with logs.open_log(log) as output:
        resource.prlimit(logs._filters[log].child.pid, resource.RLIMIT_FSIZE, (100, 100))
        child = process.start(["seq", "1000000"], output)
    assert child.wait(60) == 0
    process.kill(child)
    assert process.last_lines(log, 2) == "999999\n1000000"


def test_launches_may_open_their_logs_in_several_threads(tmp_path):
    def launch(number):
        with logs.open_log(file := tmp_path / f"{number}.log") as output:
            output.write(b"done\n")
        logs.catch_up_all(tmp_path / "elsewhere")
        return wait_for(file.read_text)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(launch, range(40))) == ["done\n"] * 40
