"""The manual's links work, and each of its commands does what the manual says."""

import functools
import inspect
import itertools
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import bench.api
from bench import plugins
from bench.analysis.summary import SUMMARY_KEYS
from bench.cli import main
from bench.job_keys import GROUPS
from bench.jobs.load import read_job
from bench.launch.environment import Environment
from bench.planning.survey import Survey
from tests.commands import ROOT, invoke, show
from tests.made_up import WOBBLE, write_experiment, write_run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONLY_PARSED = re.compile(
    r"^(setup|fetch|resume|score|nightly|tune|bisect)|--check|--offline|--against|--resume|\.bench|one-bucket"
    r"|--baseline main"
)
"""These commands download gigabytes, install packages or need a real run. Other tests run them."""
STACKS = ("ddp", "horovod", "fsdp", "deepspeed", "accelerate", "trainer")
STORED = "tests/fixtures/results-v1"
"""The real experiment whose output the tutorial quotes."""
SPEEDS = {"old": 100, "new": 100, "ddp": 100, "horovod": 80}
"""The samples per second of each arm in the made-up results."""


def commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(r"^\w*\$ +(?:\w+=\S+ )?bench (.*)", text, re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=f"{page.stem} {line[:40]}")


@functools.cache
def survey(survey=Survey.of):
    """Ask the interpreter for its stacks once, instead of once for every command."""
    return survey(Environment(), plugins.references("stack"))


def write_results(results, baseline):
    """Write two experiments. `compare` judges the latest, so that one has the `baseline` arm."""
    if baseline != "old":
        write_experiment(results, experiment="upgrade")
    for repeat, wobble in enumerate(WOBBLE, 1):
        shared = {"experiment": "stacks", "repeat": repeat, "arms": ["ddp", "horovod"]}
        write_run(results, "ddp", SPEEDS["ddp"], **shared)
        write_run(results, "horovod", SPEEDS["horovod"] * wobble, **shared)
    if baseline == "old":
        write_experiment(results, experiment="upgrade")


@pytest.fixture
def project(tmp_path, monkeypatch, data):
    """Change to a folder that has every input file which the manual names."""
    for folder in ("examples", STORED):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "trainer-output").mkdir()
    (tmp_path / "ci").mkdir()
    for name in ("ci/baseline", "ci/candidate", "lock", "new"):
        (tmp_path / f"{name}.txt").write_text("torch\n")
    for name, source in {
        "old-run.log": "logs/torchdistill/cola-bert-base-one-line.txt",
        "trainer-output/trainer_state.json": "logs/hf-trainer/multi-eval-sets.json",
        "train-v2.0-first10.json": "squad/train-v2.0-first10.json",
    }.items():
        shutil.copy(data / source, tmp_path / name)
    for name in (
        "reviews-train.csv",
        "reviews-dev.csv",
        *(f"examples/causal_lm/{n}.txt" for n in ("train", "eval")),
    ):
        (tmp_path / name).write_text("text,label\ngood,1\nbad,0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin")
    monkeypatch.setattr(Survey, "of", lambda *_: survey())


def parse(words):
    """Return the command's parameters. Click raises an error for an unknown flag or a bad value."""
    command = main
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context("bench", list(words)).params


def values_of(flag, words):
    return [value for word, value in itertools.pairwise(words) if word == flag]


def value_of(flag, words, default=None):
    return next(iter(values_of(flag, words)), default)


def table_rows(text):
    """Map the first cell of each printed row to the other cells. A blank first cell is ""."""
    rows = (re.split(r"  +", line) for line in text.splitlines())
    return {first: rest for first, *rest in rows if rest}


def is_shown_as(typed, shown):
    """A plan shows a number as its key's type has it, and a data file by its absolute path."""
    if re.fullmatch(r"[\d.]+", typed):
        return float(shown) == float(typed)
    return shown.lower() == typed.lower() or shown == str(Path(typed).resolve())


def check_quoted_output(words):
    """The stored experiment is a regression, for which `compare` exits with 1."""
    printed = invoke(*words, code=int(words[0] == "compare")).output
    assert f"$ bench {shlex.join(words)}\n{printed}```" in (ROOT / "docs/tutorial.md").read_text()


def check_doctor(words):
    rows = table_rows(invoke(*words).stdout)
    assert rows["interpreter"] == [Environment().python]
    assert [name for name in STACKS if not rows[f"stack {name}"][0].startswith("ready")] == []


def check_run(words):
    printed = invoke(*words, "--dry-run").stdout
    if value_of("--launcher", words) == "slurm":
        return check_batch_script(words, printed.splitlines())
    rows = table_rows(printed)
    default_job = "squad2-roberta-large" if survey().gpus else "smoke"
    job = read_job(value_of("--job", words, default_job))
    assert re.search(rf"^Job: {job.name} ", printed, re.MULTILINE)

    labels, stacks = [], []
    counts = value_of("--workers", words, "").split(",")
    for arm in values_of("--stack", words):
        stack, label = arm.partition(":")[0], re.search(r"label=([^,]+)|$", arm)[1] or arm
        if stack == "command":
            command = re.search(r'run="(.*?)"', arm)[1]
            assert f"{label}: {command} (in {Path.cwd()})" in printed
            continue
        labels += [f"{label}:workers={count}" for count in counts] if len(counts) > 1 else [label]
        stacks += [stack] * len(counts)
    assert (rows[""], rows["stack"]) == (labels, stacks)

    settings = {"model": job.checked().recipe.model}
    settings |= dict(text.split("=", 1) for text in values_of("--set", words))
    for key, flag in (("repeat", "--repeat"), ("seed", "--seeds")):
        if flag in words:
            settings[key] = value_of(flag, words)
    if "--budget" in words:
        settings.setdefault("repeat", "by budget")
    for key, typed in settings.items():
        assert [is_shown_as(typed, cell) for cell in rows[key]] == [True] * len(labels), key
    if "--nnodes" in words:
        assert f" on {value_of('--nnodes', words)} hosts, lockstep" in printed


def check_scripts(words):
    """tests/scripts runs the examples, so here the commands are only planned."""
    printed = invoke("run", *words[1:], "--dry-run").stdout
    for command in values_of("--script", words):
        assert f"{command.split()[-1]}: {command} (in {Path.cwd()})" in printed


def check_batch_script(words, lines):
    wanted = [word.partition("=")[2] for word in words if word.startswith("--sbatch-arg=")]
    wanted.append(f"--nodes={value_of('--nnodes', words)}")
    assert {f"#SBATCH {option}" for option in wanted} <= set(lines)
    arms = [f"--stack={arm}" for arm in values_of("--stack", words)]
    arguments = [f"--job={value_of('--job', words)}", *arms, "--offline"]
    assert lines[-2] == f"export BENCH_ARGUMENTS='{' '.join(arguments)}'"
    assert lines[-1].endswith("bench run")


def check_explain(words):
    """The manual explains only the 2020 comparison, and lists these changes in this order."""
    assert list(table_rows(invoke(*words, "--dry-run").stdout).items()) == [
        ("Setting", ["From", "To"]),
        ("padding", ["max_length", "longest"]),
        ("sync_every_micro_batch", ["true", "false"]),
        ("find_unused_parameters", ["true", "false"]),
        ("stack", ["ddp", "horovod"]),
    ]


def check_compare(words):
    baseline = value_of("--baseline", words)
    known = {"old": ("new", "pass", 0), "ddp": ("horovod", "regression", 1)}
    candidate, verdict, code = known[baseline]
    printed, name = invoke(*words, code=code).stdout, f"{candidate} against {baseline}"
    assert f"{name}: {verdict}\n" in printed and printed.endswith(f"Verdict: {verdict}\n")
    ratio = SPEEDS[candidate] / SPEEDS[baseline]
    assert table_rows(printed)["speed (ratio)"][0].startswith(f"{ratio:.3f} (")
    for file in values_of("--markdown", words):
        assert f"### {name}: {verdict}\n" in Path(file).read_text()
    for file in values_of("--junit", words):
        (suite,) = ElementTree.parse(file).getroot()
        assert (suite.get("name"), suite.get("failures")) == (name, str(code))


def check_report(words):
    headline, *_, wrote = invoke(*words).stdout.splitlines()
    finding = {
        "ddp": "Keep ddp: horovod is 20% slower.",
        "horovod": "Use ddp: it is 25% faster than horovod",
    }[value_of("--baseline", words, "ddp")]
    assert finding in headline and wrote == "Wrote reports/index.html"
    for name in ("index.html", "report.md"):
        assert finding in Path("reports", name).read_text()
    assert len(json.loads(Path("reports/summary.json").read_text())) == len(show("results"))
    assert set(pd.read_csv("reports/summary.csv")["label"]) == set(SPEEDS)
    assert Path("reports/headline.png").read_bytes().startswith(b"\x89PNG")


def check_import(words):
    assert "Imported 2 runs into results." in invoke(*words).stdout
    runs = [run for run in show("results") if run["source"] == "imported"]
    steps = {run["label"]: run["steps"] for run in runs}
    assert steps == {"torchdistill": 1605, "Hugging Face Trainer": 12030}
    for key, typed in (text.split("=") for text in values_of("--set", words)):
        assert {str(run[key]) for run in runs} == {typed}


def check_export(words):
    invoke(*words)
    out, kind, runs = Path(value_of("--out", words)), value_of("--format", words), show("results")
    if kind == "tensorboard":
        assert len({file.parent for file in out.rglob("events.out.tfevents.*")}) == len(runs)
    elif kind == "parquet":
        ids = {run["id"] for run in runs}
        for table in ("runs", "steps", "scores"):
            assert set(pd.read_parquet(out / f"{table}.parquet")["id"]) == ids
    else:
        series = json.loads(out.read_text())
        if kind == "bencher-v1":
            ((horovod,),) = (each for name, each in series.items() if name.endswith("/ horovod"))
            found = {name: each["value"] for name, each in horovod["measures"].items()}
        else:
            horovod = (each for each in series if "/ horovod " in each["name"])
            found = {each["name"].split()[-1]: each["value"] for each in horovod}
        higher = {"throughput": 80, "speed-ratio": 0.8, "exact": 77, "f1": 80}
        lower = {"peak-memory": 2**30}
        expected = lower if value_of("--direction", words) == "lower" else higher
        assert found == pytest.approx(
            higher | lower if kind == "bencher-v1" else expected, rel=1e-3
        )


CHECKS = {
    "doctor": check_doctor,
    "run": check_run,
    "explain": check_explain,
    "compare": check_compare,
    "report": check_report,
    "import": check_import,
    "export": check_export,
}
"""When the manual shows another kind of command, add its check here."""


@pytest.mark.slow
@pytest.mark.parametrize("words", list(commands()))
def test_a_command_does_what_the_manual_says(project, words):
    """A command that would train is run only as far as --dry-run."""
    words = [word.replace("/envs/old/bin/python", sys.executable) for word in words]
    write_results(Path("results"), value_of("--baseline", words))
    if ONLY_PARSED.search(" ".join(words)):
        assert parse(words)
        for job in values_of("--job", words):
            assert read_job(job).name == job
    elif "--script" in words:
        assert parse(words)
        check_scripts(words)
    elif STORED in words:
        check_quoted_output(words)
    else:
        CHECKS[words[0]](words)


@pytest.mark.slow
def test_the_python_example_runs(project, monkeypatch, capsys):
    def run(*arguments, **keywords):
        """Only check the arguments. tests/experiment trains through the real function."""
        signature.bind(*arguments, **keywords)
        return "results/stacks"

    signature = inspect.signature(bench.api.run)
    write_results(Path("results"), "ddp")
    monkeypatch.setattr(bench.api, "run", run)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1])
    printed = capsys.readouterr().out
    speeds = {label: float(speed) for label, (speed,) in table_rows(printed).items()}
    assert speeds == pytest.approx({"ddp": 100, "horovod": 80}, rel=1e-3)
    assert printed.splitlines()[-2:] == ["regression", "reports/index.html"]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_job_key_and_metric_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [name for group in GROUPS for name in group.names()] + SUMMARY_KEYS
    assert [name for name in names if not re.search(f"`{name}[`.]", text)] == []
