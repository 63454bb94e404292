"""Secrets, caches that others use, and input that must be refused without a traceback."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import huggingface_hub.constants
import psutil
import pyarrow.parquet
import pytest

from bench import cache, redaction
from bench.collect import limits, machine
from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.launch.spec import Controls
from bench.planning import assets, models
from bench.store import checkpoints
from tests.commands import (
    BENCH,
    ROOT,
    alive,
    bench,
    events,
    invoke,
    running,
    show,
    training_ranks,
    wait_for,
)

STORED = ROOT / "tests/fixtures/results-v1"
SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "form",
    [
        "train.py --hub_token {} --lr 1",
        "train.py --wandb-api-key={}",
        "env HF_TOKEN={} python",
        "bash -c 'x --password \"{}\"'",
        "--data https://me:{}@example.org/a",
        "'https://example.org/a?token={}&b=1'",
        "logger.api_key={}",
        "--accessToken {} --lr 1",
        "--developer-token={}",
        "--db-pass {}",
        "PGPASSWORD={} psql",
        "--export=ALL,HF_TOKEN={}",
        "--header 'Authorization: Basic {}'",
        "-H 'X-Api-Key: {}'",
        """--config '{{"lr": 1, "api_key": "{}"}}'""",
    ],
)
def test_what_looks_like_a_secret_is_hidden_once(form):
    hidden = form.format(redaction.REDACTED)
    assert redaction.hide(form.format("0ther-value")) == redaction.hide(hidden) == hidden


@pytest.mark.parametrize("before", ["u:ab/cd", "u:a@b", "0123456789abcdef0123"])
def test_a_password_or_token_in_an_address_is_hidden_whole(before):
    user = "u:" * before.startswith("u:")
    assert redaction.hide(f"https://{before}@host/a") == f"https://{user}<redacted>@host/a"


def test_a_printed_secret_is_hidden_with_its_spaces_and_under_a_run_together_name(monkeypatch):
    monkeypatch.setattr(redaction, "known", set())
    redaction.remember("x --password 'two words'", {"PGPASSWORD": SECRET, "PWD": "/home/me"})
    printed = f"--password two words and {SECRET} in /home/me"
    assert redaction.hide(printed) == "--password <redacted> and <redacted> in /home/me"


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ("x  1 --token 'an other'", True),
        ("x 3 --token secret", False),
        ("x 1 --token secret --lr 2", False),
        ("x 1 --token secret more.yaml", False),
        ("x 1 --token 'secret", False),
    ],
)
def test_a_command_that_is_given_again_may_differ_only_in_its_secrets(given, same):
    assert redaction.is_hidden_form("x 1 --token <redacted>", given) is same


def test_ordinary_arguments_are_no_secrets():
    text = (
        "x --max_tokens 512 --tokenizer gpt2 --pad_token PAD --use_auth_token true --token --lr 1"
        """ --max_token 100000 --second_pass 2 {"eos_token": "END"} ssh://git@host"""
        " http://host:8080/model@v1"
    )
    assert redaction.hide(text) == text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["command", "script"])
def test_a_secret_that_a_failing_program_prints_is_nowhere(tmp_path, kind):
    (tmp_path / "fail.sh").write_text('echo "got $2 and $MY_API_KEY"; exit 1')
    command, env = f"sh fail.sh --hub_token {SECRET}", {"MY_API_KEY": f"{SECRET[::-1]}"}
    done = bench(
        "run", f"--stack={kind}:run={command}", "--repeat=1", cwd=tmp_path, env=env, code=1
    )
    invoke("report", tmp_path / "results", "--out", tmp_path / "report")
    files = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    everything = b"".join([*files, done.stdout.encode(), done.stderr.encode()])
    assert b"got <redacted> and <redacted>" in everything
    assert SECRET.encode() not in everything and SECRET[::-1].encode() not in everything
    again = ["resume", tmp_path / "results", "--add-repeats=1", "--retry-failed"]
    assert "Set BENCH_ARM1_RUN" in bench(*again, code=2).stderr
    other = {"BENCH_ARM1_RUN": f"{command} --lr 2"}
    assert "have changed: the command" in bench(*again, env=other, code=2).stderr
    bench(*again, env={"BENCH_ARM1_RUN": command}, code=1)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["api", "torchrun"])
def test_no_secret_is_in_a_childs_arguments_or_on_disk_when_all_is_killed(tmp_path, way):
    (tmp_path / "talk.sh").write_text('echo "got $DB $BENCH_ARGUMENTS."; sleep 300')
    arm = f"command:run=sh talk.sh,cwd={tmp_path},env.DB=postgres://me:{SECRET}@db"
    program = [BENCH, "run", "--stack", arm, "--out", tmp_path, "--launcher=torchrun"]
    if way == "api":
        program = [sys.executable, "-c", f"import bench; bench.run({arm!r}, out='{tmp_path}')"]
    with running(log=tmp_path / "log", program=program) as process:
        log = wait_for(lambda: next(tmp_path.glob("*/*/logs/output.log"), None))
        assert wait_for(log.read_text) == "got postgres://me:<redacted>@db .\n"
        family = process.children(recursive=True)
        arguments = [each.cmdline() for each in family if alive(each)]
        for each in process, *family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    assert SECRET not in str(arguments)
    assert not any(SECRET.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_cache_entry_is_as_readable_as_its_folder_and_a_cut_off_file_is_named(tmp_path):
    def make(folder):
        folder.mkdir()
        (folder / "weights").write_text("12345")
        (folder / "weights").chmod(0o600)

    tmp_path.chmod(0o755)
    entry = cache.ensure(tmp_path / "entry", make)
    assert (entry / "weights").stat().st_mode & 0o777 == 0o644
    (entry / "weights").write_text("123")
    with pytest.raises(BenchError, match=r"entry/weights has 3 bytes, not 5\. Delete"):
        cache.ensure(entry, make)


def test_an_edited_copy_of_a_cached_model_is_not_held_to_the_entrys_sizes(tmp_path):
    def make(folder):
        folder.mkdir()
        (folder / "config.json").write_text("{}")

    own = cache.ensure(tmp_path / "entry", make).rename(tmp_path / "own")
    (own / "config.json").write_text('{"num_hidden_layers": 2}')
    assert models.fetch(str(own)) == own


def test_offline_a_model_is_taken_from_the_users_hub_cache(tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub/models--me--mine", "a" * 40
    (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    job = read_job("smoke").updated({"model": "me/mine"}, "").checked()
    for name in "config.json", "tokenizer.json", "model.safetensors":
        with pytest.raises(BenchError, match="lacks"):
            assets.require_cached([job])
        (snapshot / name).write_text("{}")
    assets.require_cached([job])
    assert (models.fetch("me/mine") / "model.safetensors").read_text() == "{}"


@pytest.mark.parametrize(
    ("status", "text", "words"),
    [
        (401, "401 Client Error", "accept its terms"),
        (404, "No space left on device", "Set BENCH_CACHE"),
    ],
)
def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch, status, text, words):
    def refuse(*_):
        error = RuntimeError(text)
        error.response = SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    with pytest.raises(BenchError, match=words):
        models.fetch("me/gated")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--job=~nosuchuser/job.toml"], "neither a job file"),
        (["--stack=ddp:python=~nosuchuser/python"], "is not a program"),
        (["--stack=command:run=true,cwd=~nosuchuser"], "is not a folder"),
        (["--out", os.fsdecode(b"caf\xe9")], "is not UTF-8"),
        (["--job=smoke", "--set=parameter_groups=" + "[" * 9000], "parameter_groups cannot be"),
        (["--job=huge.toml"], "more than 1 MiB"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with Path("huge.toml").open("wb") as file:
        file.truncate(1500 * 2**20)
    assert message in invoke("run", "--stack=ddp", *words, code=2).stderr


def test_damaged_and_foreign_files_cost_only_themselves(tmp_path):
    results = shutil.copytree(STORED, tmp_path / "results")
    before = len(show(results))
    (results / "run.json").write_text('{"of": "another tool"}')
    assert len(show(results)) == before
    record, other = (
        next(results.glob(f"*/{name}/run.json")) for name in ("1-ddp-r2", "2-horovod-r1")
    )
    record.write_text(json.dumps(json.loads(record.read_text()) | {"workers": 10**9}))
    os.truncate(other, 3 * 2**30)
    os.truncate(next(results.glob("*/2-horovod-r2/events/rank-0.jsonl")), 3 * 2**30)
    done = invoke("report", results, "--out", tmp_path / "report")
    assert "damaged at workers" in done.stderr and "more than 48" in done.stderr
    report = (tmp_path / "report/report.md").read_text()
    assert "larger than 1 GiB" in report and "ddp has no run in repeat 2" in report


def test_exports_keep_their_schema_and_follow_their_readers(tmp_path):
    invoke("export", STORED, "--format=parquet", "--out", tmp_path / "measured")
    invoke("import", ROOT / "tests/fixtures/logs/cases/megatron.log", "--out", tmp_path / "logs")
    invoke("export", tmp_path / "logs", "--format=parquet", "--out", tmp_path / "imported")
    for table in "runs", "steps", "scores":
        one, other = (
            {each.name: str(each.type) for each in pyarrow.parquet.read_schema(file)}
            for file in tmp_path.glob(f"*/{table}.parquet")
        )
        assert "null" not in {*one.values(), *other.values()}
        assert {name for name in one.keys() & other.keys() if one[name] != other[name]} == set()
    old, new = (
        json.loads(invoke("export", STORED, f"--format={x}").stdout)
        for x in ("bencher", "bencher-v1")
    )
    assert new == {name: [{"measures": measures}] for name, measures in old.items()}
    invoke("compare", STORED, "--baseline=ddp", "--junit", tmp_path / "junit.xml", code=1)
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert "skipped" not in root.attrib and all("time" in x.attrib for x in (root, *root, *root[0]))


@pytest.mark.slow
def test_a_closed_pipe_a_file_size_limit_and_a_renamed_folder(tmp_path):
    def shell(line):
        command = ["bash", "-o", "pipefail", "-c", line, BENCH]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert shell("$0 run --stack command:run=true 2>&1 | head -1").returncode == 0
    assert show(tmp_path / "results")[0]["status"] == "completed"
    assert "Raise `ulimit -f`" in shell("ulimit -f 1; $0 run --stack command:run=true").stderr
    moved = shell("$0 run --stack 'command:run=mv results moved' --repeat 2")
    assert moved.returncode == 1 and "was moved or deleted" in moved.stderr


@pytest.mark.slow
def test_a_signal_to_all_processes_saves_a_checkpoint_and_a_kill_leaves_no_folder(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    words = ["run", "--job=smoke", "--stack=ddp", "--repeat=1", "--set=max_steps=5000"]
    where = {"log": tmp_path / "log", "env": {"TMPDIR": str(scratch)}, "program": [BENCH]}
    with running(*words, "--out", tmp_path, **where) as process:
        training_ranks(tmp_path, "1-ddp-r1")
        for each in process, *process.children(recursive=True):
            each.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    (run,) = show(tmp_path)
    assert checkpoints.steps(Path(run["path"])) == [run["steps"]]
    with running("resume", tmp_path, **where) as process:
        wait_for(lambda: list(scratch.glob("bench-*")))
        process.kill()
    assert wait_for(lambda: not list(scratch.glob("bench-*")), 30)


def test_a_horovod_script_outlasts_the_other_arms_turns():
    """Its default of 30 s ends it while another script is starting."""
    assert int(Controls.for_scripts(True).variables["HOROVOD_GLOO_TIMEOUT_SECONDS"]) >= 86400


def test_a_run_records_the_periods_in_which_the_quota_paused_it(tmp_path, monkeypatch):
    (counts := tmp_path / "cpu.stat").write_text("nr_periods 100\nnr_throttled 50\n")
    (tmp_path / "later").write_text("nr_periods 140\nnr_throttled 60\n")
    (tmp_path / "membership").write_text("0::/")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    arm = f"--stack=command:run=cp {tmp_path}/later {counts}"
    invoke("run", arm, "--repeat=1", "--out", tmp_path / "results")
    (run,) = show(tmp_path / "results")
    (quota,) = events(run["path"], "launcher", "quota")
    assert (quota["throttled_periods"], quota["periods"]) == (10, 40)
    assert any("CPU quota paused" in warning for warning in run["warnings"])


@pytest.mark.slow
def test_another_bench_on_the_same_cores_is_noticed(tmp_path):
    words = ["run", "--stack=command:run=sleep 300", "--repeat=1", "--out", tmp_path]
    with running(*words, log=tmp_path / "log", program=[BENCH]) as other:
        wait_for(lambda: other.pid in machine.other_benches())
        done = bench("run", "--stack=command:run=true", "--repeat=1", "--out", tmp_path)
    assert "uses the same cores" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("sentencepiece")), reason="the tokenizer could be converted")
def test_a_sentencepiece_tokenizer_names_the_packages_that_it_needs(tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    (model / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    (model / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\x00\x00\x00\x00\x18\x02")
    words = ["--job=sft-smollm2", f"--set=model={model}", "--set=pretrained=false"]
    words += ["--set=data.train=synthetic:train", "--set=data.eval=synthetic:dev"]
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    assert "pip install sentencepiece protobuf" in invoke("fetch", *words, code=2).stderr
