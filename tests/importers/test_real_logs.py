"""Checks published logs against their expected values, and the logs of a real Trainer."""

import json
import shutil
import sys

import pytest

from tests.commands import compare, invoke, show
from tests.logs import check_real_trainer_logs, imported

BOTH = "comparison-2020/roberta-large-both-stacks.txt"


@pytest.fixture(scope="module")
def read(data):
    expected = json.loads((data / "logs/expected.json").read_text())
    return lambda name, *more: (imported(data / "logs" / name, *more), expected[name]["expected"])


def has(run, **values):
    close = {k: pytest.approx(v, 1e-3) if isinstance(v, float) else v for k, v in values.items()}
    assert {key: run[key] for key in values} == close


def test_the_2020_comparison(read):
    runs, expected = read(BOTH)
    assert [(run["status"], run["steps"]) for run in runs[:4]] == [
        ("interrupted", steps) for steps in (150, 0, 6300, 0)
    ]
    for run, right in zip(runs[4:], expected, strict=True):
        scores = right.pop("quality")
        right["train_seconds"] *= 1.0
        has(run, **right)
        assert {name: run["quality"][name] for name in scores} == pytest.approx(scores, abs=0.005)
    assert [run["restarts"] for run in runs[4:]] == [4, 0]
    assert [run["logged_rate"] for run in runs[4:]] == pytest.approx([3.1, 1.0], abs=0.02)


def test_the_report_of_the_2020_comparison_names_its_traps(data, tmp_path):
    results, report = tmp_path / "results", tmp_path / "report"
    invoke("import", data / "logs" / BOTH, "--out", results)
    finding = invoke("report", results, "--out", report).stdout
    assert "8.76 h against 13.64 h, a ratio of 1.56" in finding
    text = (report / "report.md").read_text()
    for words in (
        "4 abandoned launches",
        "3.11 samples/s of one rank, but the whole job did 12.4",
        "A tuned score stands against an untuned one",
        "85.88/88.73",
        "| 84.88 | 88.08 |",
        "(speed-quality.png)",
    ):
        assert words in text
    (found,) = compare(results, "--baseline", "Hugging Face + torch.distributed").values()
    assert (found["verdict"], found["parity"]) == ("inconclusive", "unknown")


def test_all_logs_share_a_report_and_are_imported_once(data, tmp_path):
    results, logs = tmp_path / "results", tmp_path / "logs"
    shutil.copytree(data / "logs", logs, ignore=shutil.ignore_patterns("cases"))
    invoke("import", logs, "--out", results)
    before = show(results)
    assert "Imported 0 runs" in invoke("import", logs, "--out", results).stdout
    assert show(results) == before
    assert sum(run["status"] == "completed" for run in before) == 10
    invoke("report", results, "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert 'alt="Speed against eval_accuracy"' in page
    assert 'alt="Scores during training"' in page


def test_gluonnlp_for_mxnet_1(read):
    (run,), right = read("gluonnlp/bert-large-squad2.log")
    has(
        run,
        steps=right["steps"],
        train_seconds=right["wall_s"],
        samples_per_second=right["samples_per_s"],
        global_batch=right["batch_size"],
        final_loss=right["last_logged_loss"],
        restarts=right["restarts"],
    )
    assert run["quality"] == right["metrics"]


def test_torchdistill_on_imagenet(read):
    (run,), right = read("torchdistill/kd-resnet18.log")
    has(
        run,
        steps=right["steps"],
        wall_seconds=right["wall_s"],
        workers=right["world_size"],
        logged_rate=right["last_img_per_s_per_process"],
        samples_per_second=None,
    )
    scores = [run["quality"][name] for name in ("acc1", "acc5", "teacher_acc1")]
    assert scores == [right[name] for name in ("student_acc1", "student_acc5", "teacher_acc1")]
    assert run["train_seconds"] < run["wall_seconds"] - 100 * 25


def test_torchdistill_on_one_line_with_the_users_batch(read):
    (run,), right = read("torchdistill/cola-bert-base-one-line.txt", "--set", "global_batch=16")
    has(run, steps=right["steps"], workers=right["workers"], status="completed")
    assert 130 <= run["train_seconds"] <= 132
    assert run["peak_gpu_memory_bytes"] == right["max_mem_mib"] * 2**20
    assert run["quality"] == pytest.approx(right["quality"], abs=1e-4)
    assert run["given"] == {"global_batch": 16}
    assert "but the whole job did 195 samples/s" in " ".join(run["warnings"])


def test_trainer_states(read):
    (run,), right = read("hf-trainer/trainer-state-pasted-from-web.txt")
    del right["loss_entries"]
    has(run, **right, global_batch=6, final_loss=1.5021, workers=None)
    (run,), right = read("hf-trainer/multi-eval-sets.json")
    has(run, steps=right["steps"], final_loss=right["last_logged_loss"], status="completed")
    has(run, train_seconds=None, samples_per_second=None, restarts=None)
    for name in ("eval_g5_accuracy", "eval_g5_loss"):
        assert run["quality"][name] == right["last_eval"][name]


@pytest.mark.parametrize(
    ("name", "samples"),
    [("nvidia-dgxa100", 3_000_256), ("graphcore-pod16", 2_450_238), ("habana-hls1", 2_401_280)],
)
def test_mlperf(read, name, samples):
    (run,), right = read(f"mlperf/bert-{name}.txt")
    has(
        run,
        status="completed",
        job="mlperf-bert",
        wall_seconds=right["wall_s"],
        global_batch=right["batch_size"],
        samples_per_second=samples / right["wall_s"],
        restarts=right["restarts"],
    )
    assert run["quality"] == {"eval_accuracy": right["final_eval_accuracy"]}


def test_several_logs_in_one_file_give_what_they_give_apart(data, tmp_path):
    files = sorted(file for file in (data / "logs").glob("*/*") if file.parent.name != "cases")
    (tmp_path / "all").write_text("\n".join(file.read_text() for file in files))

    def facts(runs):
        keys = ("stack", "status", "steps", "train_seconds", "samples_per_second", "quality")
        return sorted(json.dumps([run[key] for key in keys]) for run in runs)

    assert facts(imported(tmp_path / "all")) == facts(imported(*files))


@pytest.mark.slow
def test_a_real_trainer_whole_stopped_early_and_resumed(tmp_path):
    from tests.trainer_script import LOGGING

    check_real_trainer_logs(sys.executable, tmp_path, LOGGING)
