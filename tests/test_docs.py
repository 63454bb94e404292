"""The manual's commands and links work."""

import functools
import inspect
import re
import shlex
import shutil
import sys

import pytest

import bench.api
from bench import plugins
from bench.analysis.summary import Summary
from bench.cli import main
from bench.job_keys import GROUPS
from bench.launch.environment import Environment
from tests.commands import ROOT, invoke
from tests.made_up import write_experiment, write_run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONLY_PARSED = re.compile(r"^(setup|fetch|resume|score)|--check|--offline|one-bucket")
"""They download gigabytes, install, or need a run of their own. Other tests run each for real."""


def commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(r"^\w*\$ +(?:\w+=\S+ )?bench (.*)", text, re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=f"{page.stem} {line[:40]}")


@functools.cache
def survey(survey=Environment.survey):
    return survey(Environment(), plugins.references("stack"))


@pytest.fixture
def project(tmp_path, monkeypatch, data):
    """A folder with all that the manual names."""
    for repeat in (1, 2):
        for label in ("ddp", "horovod"):
            write_run(tmp_path / "results", label, repeat=repeat, experiment="first")
    write_experiment(tmp_path / "results")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "trainer-output").mkdir()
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
    monkeypatch.setattr(Environment, "survey", lambda *_: survey())  # once, not per command


@pytest.mark.slow
@pytest.mark.parametrize("words", list(commands()))
def test_a_command_runs_or_if_it_trains_is_planned(project, words):
    words = [word.replace("/envs/old/bin/python", sys.executable) for word in words]
    if ONLY_PARSED.search(" ".join(words)):
        command, rest = main, words
        while hasattr(command, "commands"):
            command, rest = command.commands[rest[0]], rest[1:]
        assert command.make_context("bench", rest).params
    else:
        result = invoke(*words, *["--dry-run"] * (words[0] in ("run", "explain")))
        assert result.output or "--out" in words


@pytest.mark.slow
def test_the_python_example_runs(project, monkeypatch, capsys):
    signature = inspect.signature(
        bench.api.run
    )  # tests/experiment/test_workloads.py trains through it
    monkeypatch.setattr(
        bench.api, "run", lambda *a, **k: signature.bind(*a, **k) and "results/first"
    )
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1])
    assert capsys.readouterr().out.splitlines()[-2:] == ["pass", "reports/index.html"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_job_key_and_metric_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [name for group in GROUPS for name in group.names()] + list(Summary.__annotations__)
    assert [name for name in names if not re.search(f"`{name}[`.]", text)] == []
