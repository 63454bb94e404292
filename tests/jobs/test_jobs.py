import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import units
from bench.errors import BenchError
from bench.jobs.arms import parse_arm, parse_arms, redacted
from bench.jobs.load import builtin_jobs, parse_assignments, read_job
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.plugins import references
from tests.commands import invoke


def test_the_full_job_is_the_published_recipe():
    values = read_job("squad2-roberta-large").checked().values()
    expected = {
        "model": "FacebookAI/roberta-large",
        "global_batch": 48,
        "epochs": 3,
        "max_length": 512,
        "doc_stride": 128,
        "max_question_length": 64,
        "learning_rate": 3e-5,
        "adam_epsilon": 1e-6,
        "weight_decay": 0.01,
        "warmup_ratio": 0.2,
        "max_grad_norm": 1.0,
        "n_best": 20,
        "max_answer_length": 30,
        "seed": 42,
    }
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize("name", builtin_jobs())
def test_a_printed_builtin_job_is_a_job_file_that_states_every_value(name, tmp_path):
    file = tmp_path / "copy.toml"
    file.write_text(invoke("jobs", name).stdout)
    copy = read_job(str(file))
    assert copy.checked().values() == read_job(name).checked().values()
    assert {copy.settings[key].origin for key in copy.key_names()} == {str(file)}
    assert name in invoke("jobs").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_builds_on_its_base_and_finds_files_beside_it(tmp_path, encoding):
    (tmp_path / "mine.json").write_text("{}")
    text = 'base = "smoke"\r\nseed = 7 # café\r\n[data]\r\ntrain = "mine.json"\r\n'
    (tmp_path / "job.toml").write_bytes(codecs.encode(text, encoding))
    job = read_job(str(tmp_path / "job.toml")).updated({"max_steps": "5"}, "--set").checked()
    assert (job.name, job.recipe.seed, job.recipe.max_steps) == ("job", 7, 5)
    assert job.recipe.train_data == str(tmp_path / "mine.json")
    assert job.recipe.eval_data == "synthetic:dev"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 1", "unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ("global_batch = 0", "global_batch cannot be 0. It should be greater than 0"),
        ("global_batch = true", "global_batch cannot be True"),
        ("learning_rate = nan", "learning_rate cannot be nan"),
        ('precision = "fp8"', "'fp32', 'bf16' or 'fp16'"),
        ('base = "job.toml"', "its own base"),
        ("seed = ", "not valid TOML"),
        ("", "sets nothing"),
    ],
)
def test_a_bad_job_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(BenchError, match=message) as error:
        read_job(str(tmp_path / "job.toml")).checked()
    assert "job.toml" in str(error.value)


@given(
    st.sampled_from(read_job("smoke").key_names()),
    st.text(max_size=12) | st.text("~./a", max_size=5),
)
def test_any_override_is_taken_or_refused_clearly(key, value):
    try:
        job = read_job("smoke").updated(parse_assignments([f"{key}={value}"]), "--set").checked()
    except BenchError as error:
        assert key in str(error)
    else:
        assert key in job.values()


def test_an_arm_is_split_into_its_parts():
    arm = parse_arm('ddp:label="a,b",python=/x/python,env.NCCL_ALGO=Ring,workers=4,dropout=0')
    assert (arm.stack, arm.label, arm.python) == ("ddp", "a,b", "/x/python")
    assert arm.env == {"NCCL_ALGO": "Ring"}
    assert arm.settings == {"workers": "4", "dropout": "0"}
    assert parse_arm("ddp:padding=longest").label == "ddp:padding=longest"


@given(
    st.dictionaries(st.from_regex(r"k[a-z_]{0,6}", fullmatch=True), st.text("ab ,=:'/", max_size=8))
)
def test_quoted_values_come_back_whole(settings):
    text = "ddp:" + ",".join(f'{key}="{value}"' for key, value in settings.items())
    assert parse_arm(text).settings == settings


@given(st.text("ab:=,\"' .", max_size=14))
def test_any_arm_is_parsed_or_refused_clearly(text):
    try:
        assert parse_arm(text).label
    except BenchError as error:
        assert "--stack" in str(error)


def test_secrets_stay_out_of_the_label_and_the_store():
    secrets = "env.HF_TOKEN=hunter2,env.NCCL_AUTH_KEY=hunter2,env.TORCH_INDEX=https://a:hunter2@b"
    arm = parse_arm(f"ddp:{secrets},env.NCCL_DEBUG=INFO")
    stored = redacted(arm.env, [{"HF_TOKEN": "another"}, arm.env])
    assert "hunter2" not in arm.label + str(stored)
    assert (stored["NCCL_DEBUG"], stored["HF_TOKEN"]) == ("INFO", "<redacted>2")
    assert arm.env["HF_TOKEN"] == "hunter2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ddp:python=,label=old", "python= is empty"),
        ('ddp:python=""', "python= is empty"),
        ("command:run=true,log=", "log= is empty"),
        ("command:run=true,cwd= ", "cwd= is empty"),
        ("ddp:label=old python=/envs/old/bin/python", "a space between label= and python="),
        ("ddp:python= label=old", "a space between python= and label="),
        ("ddp:env.MY_TOKEN=hunter2 workers=2", "a space between env.MY_TOKEN= and workers="),
        ("command:run=python train.py log=out.csv", "a space between run= and log="),
    ],
)
def test_an_empty_value_or_a_space_for_a_comma_is_refused(text, words):
    with pytest.raises(BenchError, match=words) as refusal:
        make_plan(Request([parse_arm(text)]))
    assert "hunter2" not in str(refusal.value)


def test_spaces_and_empty_values_that_are_meant_stay_valid():
    arm = parse_arm('ddp:env.A=,env.B=-x --y=1, label="lr=1 bs=2",model=my models/bert')
    assert (arm.env, arm.label) == ({"A": "", "B": "-x --y=1"}, "lr=1 bs=2")
    assert arm.settings == {"model": "my models/bert"}
    assert parse_arm("command:run=python t.py lr=0.1").settings == {"run": "python t.py lr=0.1"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--stack", "ddp", "--job", ""], "The value after --job is empty"),
        (["run", "--stack", "ddp", "--budget="], "The value after --budget is empty"),
        (["doctor", "--python", ""], "The value after --python is empty"),
        (["compare", "old", ""], "An argument is empty"),
    ],
)
def test_an_empty_argument_never_becomes_a_default(arguments, words):
    assert words in invoke(*arguments, code=2).stderr


def test_clipping_can_be_switched_off_and_checkpoints_paced_by_time():
    def job(**settings):
        return read_job("squad2-roberta-large").updated(settings, "--set").checked()

    assert job(max_grad_norm="none").values()["max_grad_norm"] == "none"
    assert job(max_grad_norm="none").values_for_runners()["max_grad_norm"] == float("inf")
    paces = [job(), job(checkpoint_every="500"), job(checkpoint_every=0)]
    assert [each.monitoring.checkpoint_every for each in paces] == ["15m", 500, 0]
    with pytest.raises(BenchError, match="greater than 0, or 'none'"):
        job(max_grad_norm=0)
    for wrong in ("soon", -1, True):
        with pytest.raises(BenchError, match="a number of steps, a duration such as 15m"):
            job(checkpoint_every=wrong)


def test_labels_must_be_unique():
    with pytest.raises(BenchError, match="label=NAME"):
        parse_arms(["ddp", "ddp"])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("02:00", 120),
        ("4:32:29", 16349),
        ("1 day, 0:01:02.5", 86462.5),
        ("1d 2h 3m 4.5 s", 93784.5),
        ("0s", 0),
        ("12", None),
        ("1.2.3s", None),
    ],
)
def test_times_in_logs(text, seconds):
    assert units.seconds_in(text) == seconds


def test_durations():
    assert [units.parse_duration(t) for t in ("90s", "20m", "1h30m", "1.5h", "20min")] == [
        90,
        1200,
        5400,
        5400,
        1200,
    ]
    for text in ("20", "0m", "m", "-5m", "20ms", "1:30", "1.2.3s", ""):
        with pytest.raises(BenchError, match="20m"):
            units.parse_duration(text)


def test_another_packages_stack_keeps_its_name_beside_a_built_in_one(tmp_path, monkeypatch):
    (folder := tmp_path / "acme-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text("[bench.runners]\nfsdp = acme:FSDP\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert references.__wrapped__("stack")["fsdp"] == "acme:FSDP"


def test_a_small_size_is_never_written_as_zero():
    written = [units.size(count) for count in (0, 10, 48 * 2**10, 2**20, 1.5 * 2**30)]
    assert written == ["0 MiB", "1 KiB", "48 KiB", "1 MiB", "1.50 GiB"]
