"""Other tasks and recipes with real ranks and models, driven through the Python API."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import bench
from bench.planning import models
from tests.commands import FORKING, ROOT, invoke, show
from tests.made_up import JOB

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _forked_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", FORKING)
        yield


@pytest.fixture(scope="module")
def cola(data, tmp_path_factory):
    settings = {
        "model": "google/bert_uncased_L-2_H-128_A-2",
        "data.train": data / "cola/in_domain_train.tsv",
        "data.eval": data / "cola/in_domain_dev.tsv",
        "max_train_examples": 100,
        "max_eval_examples": 101,
        "epochs": 5,
        "optimizer": "adafactor",
        "learning_rate": 1e-3,
        "schedule": "cosine",
        "warmup_steps": 2,
        "parameter_groups": [{"pattern": r"embeddings\.", "learning_rate": 0}],
        "eval_every": "epoch",
        "checkpoint_every": 3,
        "target_metric": "accuracy",
        "target_score": 0.6,
        "patience": 2,
        "keep_best": True,
    }
    out = tmp_path_factory.mktemp("cola")
    return bench.run(["ddp", "horovod"], "cola-bert-base", settings=settings, out=out)


def test_both_stacks_classify_alike(cola):
    (found,) = bench.compare(cola, baseline="ddp", thresholds={"accuracy": 0.05})["comparisons"]
    assert (found["parity"], found["loss_drift"]) == ("identical", 0)
    limits = {each["name"]: each["threshold"] for each in found["metrics"][2:]}
    assert limits == {"matthews_correlation": 0.01, "accuracy": 0.05, "f1": 0.01}
    runs = bench.load(cola)
    assert runs["quality.accuracy"].nunique() == 1
    assert runs["status"].tolist() == ["completed"] * 2


def test_each_epoch_is_scored_off_the_clock_until_patience_ends(cola):
    run, steps = show(cola)[0], bench.load(cola, table="steps").query("label == 'ddp'")
    dates = [each["step"] for each in run["evaluations"]]
    assert dates == [4, 7, 10, 13, 16][: len(dates)]  # 100 examples in steps of 32
    assert (run["stopped_by"], run["steps"], run["best_step"]) == ("patience", dates[-1], dates[-3])
    assert run["quality"] == run["evaluations"][-1]["scores"]
    first = next(each for each in run["evaluations"] if each["scores"]["accuracy"] >= 0.6)
    assert run["steps_to_target"] == first["step"]
    assert run["seconds_to_target"] == pytest.approx(steps["seconds"][: first["step"]].sum())
    assert run["train_seconds"] + run["phase_seconds"]["evaluation"] < run["wall_seconds"]
    assert steps["learning_rate"][:4].tolist() == pytest.approx(
        [0, 5e-4, 1e-3, 1e-3 * (1 + np.cos(np.pi / 14)) / 2]
    )


def test_the_best_model_loads_in_transformers_and_has_its_score(cola, data):
    run = show(cola)[0]
    folder = Path(run["path"], "best-model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    rows = [line.split("\t") for line in (data / "cola/in_domain_dev.tsv").read_text().splitlines()]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        [row[3] for row in rows[:101]], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        said = [model.config.id2label[n] for n in model(**tokens).logits.argmax(-1).tolist()]
    assert np.mean([a == row[1] for a, row in zip(said, rows, strict=False)]) == run["best_score"]
    assert set(json.loads(Path(run["path"], "predictions.json").read_text())) <= {"0", "1"}

    start = transformers.AutoModel.from_pretrained(models.location(JOB.recipe.model))
    same = [a.equal(b) for a, b in zip(start.parameters(), model.bert.parameters(), strict=True)]
    assert same == [name.startswith("embeddings.") for name, _ in start.named_parameters()]


def test_the_report_charts_the_tasks_own_scores(cola, tmp_path):
    page = bench.report(cola, out=tmp_path).read_text()
    assert "Speed against matthews_correlation and accuracy" in page
    assert "Training to accuracy 0.6" in page
    assert (tmp_path / "scores.png").exists()
    assert "EM/F1" not in invoke("show", cola).stdout


def test_the_causal_language_model_example_learns_and_stops_at_its_target(
    data, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORCE_COLOR", "1")  # which must not keep the API from its folder
    folder = shutil.copytree(ROOT / "examples/causal_lm", tmp_path / "own")
    lines = (data / "cola/in_domain_train.tsv").read_text().splitlines()
    sentences = [line.split("\t")[3] for line in lines[:8]]
    for name in ("train.txt", "eval.txt"):
        (folder / name).write_text("\n".join(sentences))
    name = models.fetch("distilbert/distilgpt2")
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(name).eval(), 0, 0
    for ids in transformers.AutoTokenizer.from_pretrained(name)(sentences)["input_ids"]:
        with torch.no_grad():
            total += model(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1)
        count += len(ids) - 1
    before = float(total / count)

    settings = {"global_batch": 8, "epochs": 20, "warmup_steps": 0, "dropout": 0}
    settings |= {
        "target_score": np.exp(before) / 2.5,
        "stop_at_target": True,
        "checkpoint_every": 0,
    }
    results = bench.run("ddp", folder / "job.toml", settings=settings, out=tmp_path / "results")
    (run,) = show(results)
    assert bench.load(results, table="steps")["loss"][0] == pytest.approx(before, rel=1e-4)
    assert (run["stopped_by"], run["steps_to_target"]) == ("target", run["steps"])
    assert run["quality"]["perplexity"] < np.exp(before) / 2.5

    (folder / "task.py").write_text((folder / "task.py").read_text() + "# changed\n")
    assert "task of ddp" in invoke("resume", results, "--add-repeats", 1, code=2).stderr


def test_the_api_raises_the_commands_own_refusal(tmp_path):
    with pytest.raises(bench.BenchError, match="unknown key 'lr'"):
        bench.run("ddp", "smoke", settings={"lr": 1}, out=tmp_path)


def test_a_task_whose_loss_is_a_mean_is_blamed_before_any_run_is_timed(tmp_path):
    (tmp_path / "task.py").write_text(
        "from bench.tasks.classification.task import Classification\n"
        "class Mean(Classification):\n"
        "    def loss(self, outputs, batch):\n"
        "        return super().loss(outputs, batch) / len(outputs.logits)\n"
    )
    (tmp_path / "rows.csv").write_text("text,label\nA fine day.,1\nDay fine a.,0\n")
    settings = {"task": f"{tmp_path}/task.py:Mean", "data.train": tmp_path / "rows.csv"}
    with pytest.raises(bench.BenchError, match=r"^The loss of the task \S+Mean is not a sum"):
        bench.run("ddp", "smoke", settings=settings | {"max_eval_examples": 0}, out=tmp_path)


def test_the_api_raises_when_the_command_crashes_after_it_has_made_a_folder(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'bench.experiment.subprocess_run' in sys.orig_argv:\n"
        "    from bench.experiment.scheduling import Schedule\n"
        "    Schedule.run = lambda self: 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(bench.BenchError, match=f"unexpectedly, with code 1. .* is in {tmp_path}"):
        bench.run("ddp", "smoke", out=tmp_path)
