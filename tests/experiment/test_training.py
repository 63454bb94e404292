"""Real ranks: what they train, and what parity makes of it."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest

from bench import load
from bench.tasks.squad import synthetic
from tests.commands import AFRESH, SHORT, bench, by_label, compare, events, invoke, show, stacks

pytestmark = pytest.mark.slow

HONEST = [
    "ddp",
    "ddp:padding=max_length,label=padded",
    "horovod:workers=3,label=three",
    "horovod:workers=1,label=one",
]
FLAWED = ["undivided", "unreduced", "dropping", "dropping:from_step=5,label=late"]
FLAWED += ["unclipped", "shardwise", "doubling"]
# No early gradient reaches this limit, and with this epsilon Adam hides a gradient's scale.
FORGIVING = ["--set=max_grad_norm=7", "--set=adam_epsilon=1e-8", "--set=learning_rate=3e-5"]
BASELINES = ["ddp", "padded", "three", "one"]


@pytest.fixture(scope="module")
def experiment(tmp_path_factory, plugins):
    results = tmp_path_factory.mktemp("results")
    arms = stacks(*HONEST, "horovod:env.MY_TOKEN=hunter2,label=horovod", *FLAWED)
    env = plugins | {"HF_SECRET": "hunter2", "NCCL_AUTH": "hunter2"}
    once = ["--mode", "sequential", "--repeat", 1]
    done = bench("run", *SHORT, *FORGIVING, *arms, *once, "--out", results, env=env)
    (results / "output.txt").write_text(done.stdout + done.stderr)
    return results


def test_every_arm_trains_and_is_counted(experiment):
    runs = by_label(experiment)
    assert {(run["status"], run["steps"]) for run in runs.values()} == {("completed", 6)}
    for run in runs.values():
        assert 0 < run["train_seconds"] < run["wall_seconds"]
        assert run["peak_host_memory_bytes"] > 10**8
        assert run["peak_gpu_memory_bytes"] is None
        assert sum(run["phase_seconds"].values()) == pytest.approx(run["wall_seconds"], rel=0.01)
    assert runs["padded"]["padding_share"] > 0.6 > runs["ddp"]["padding_share"] > 0
    assert runs["ddp"]["quality"] == runs["horovod"]["quality"]
    assert "Parity of ddp against padded: equivalent" in (experiment / "output.txt").read_text()


@pytest.mark.parametrize("baseline", BASELINES)
def test_honest_arms_that_differ_in_padding_or_workers_are_equivalent(experiment, baseline):
    found = compare(experiment, "--baseline", baseline)
    for label in set(BASELINES) - {baseline}:
        assert found[label]["parity"] == "equivalent"
        assert {text.split(":")[0] for text in found[label]["differences"]} <= {
            "padding",
            "micro_batch",
            "workers",
        }
        assert found[label]["probe_deviation"] < 1e-4


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("undivided", "probe step 1 (fp32): gradient norm"),
        ("unreduced", "probe step 1 (fp32): gradient norm"),
        ("dropping", "probe step 1 (fp32): samples 48 against 47"),
        ("unclipped", "probe step 4 (fp32): "),
        ("shardwise", "probe step 4 (fp32): "),
        ("late", "step 5: samples 48 against 47"),
    ],
)
def test_a_flawed_runner_is_caught_at_its_step_and_quantity(experiment, baseline, label, words):
    found = compare(experiment, "--baseline", baseline)[label]
    assert (found["parity"], found["verdict"]) == ("different", "invalid")
    assert found["differences"][0].startswith(words)


def test_each_flawed_runner_gets_its_cause_everywhere(experiment):
    found = compare(experiment, "--baseline", "ddp")
    kinds = {label: [cause["kind"] for cause in each["causes"]] for label, each in found.items()}
    assert kinds == {label: [] for label in ("padded", "three", "one", "horovod")} | {
        "undivided": ["loss_scale"],
        "unreduced": ["gradient_sync"],
        "dropping": ["global_batch"],
        "late": ["global_batch"],
        "unclipped": ["clipping"],
        "shardwise": ["clipping"],
        "doubling": ["unexplained"],
    }
    text = found["undivided"]["causes"][0]["text"]
    assert text.startswith("undivided's gradient is 2.00 times ddp's, and 2 is undivided's accumul")
    assert f"Cause (loss_scale): {text}" in (experiment / "output.txt").read_text()


def test_check_names_the_causes_of_runners_without_timing_them(plugins, tmp_path):
    arms = stacks("ddp", "meanofmeans", "clipsearly", "uncleared", "ddp:weight_decay=0.5")
    done = bench("check", *SHORT, *arms, "--json", env=plugins, cwd=tmp_path, code=1)
    found = json.loads(done.stdout)["comparisons"]
    kinds = ["loss_weighting", "clipping", "stale_gradients", "optimizer"]
    assert [[cause["kind"] for cause in each["causes"]] for each in found] == [[k] for k in kinds]
    assert "speed_ratio" not in found[0]
    assert not list(tmp_path.iterdir())


def test_wrong_clipping_is_named_even_where_no_real_step_reaches_the_limit(experiment):
    assert max(load(by_label(experiment)["ddp"]["path"], table="steps")["gradient_norm"]) < 7
    found = compare(experiment, "--baseline", "ddp")
    for label in ("unclipped", "shardwise"):
        (text,) = (t for t in found[label]["differences"] if f"optimizer of {label} received" in t)
        assert text.endswith("and clipping at 7 give 7")


def test_a_flaw_that_begins_after_the_probe_is_not_called_the_same_work(experiment):
    found = compare(experiment, "--baseline", "ddp")["doubling"]
    assert (found["parity"], found["drift_from_step"]) == ("unknown", 5)
    assert "from step 5 the gradient norm differs" in found["differences"][0]


def test_no_rank_times_a_probe_step_while_rank_0_copies_the_weights(experiment):
    (probe,) = experiment.glob("*/probes/1-ddp-fp32")
    assert [step["turn"] for step in events(probe, "rank-1", "step")] == [1, 2, 3, 4]


def test_a_sweep_gives_each_worker_count_its_own_micro_batch(experiment):
    runs = by_label(experiment)
    assert [runs[label]["micro_batch"] for label in ("one", "ddp", "three")] == [12, 12, 8]


def test_a_warning_at_launch_reaches_the_run_and_the_verdict(experiment):
    if (cores := len(os.sched_getaffinity(0))) > 2:
        pytest.skip("three ranks are not too many for this machine")
    words = f"three has more threads (3) than there are cores ({cores})"
    assert words in " ".join(by_label(experiment)["three"]["warnings"])
    assert words in json.dumps(compare(experiment, "--baseline", "ddp")["three"])


def test_replicas_that_part_ways_are_noticed_without_a_second_arm(experiment):
    runs = by_label(experiment)
    assert [label for label, run in runs.items() if not run["replicas_agree"]] == ["unreduced"]


@pytest.mark.parametrize("label", BASELINES)
def test_each_question_is_answered_once_and_the_files_give_the_same_score(experiment, label):
    run = by_label(experiment)[label]
    predictions, odds = (Path(run["path"], name) for name in ("predictions.json", "null_odds.json"))
    assert list(json.loads(predictions.read_text())) == [f"dev-{n}" for n in range(25)]
    scored = invoke(
        "score", "synthetic:dev", predictions, "--null-odds", odds, "--threshold", 0, "--subset"
    )
    assert json.loads(scored.stdout) == run["quality"]


def test_no_secret_is_stored_or_printed(experiment):
    files = [path for path in experiment.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert (
        "Set BENCH_ARM5_MY_TOKEN" in bench("resume", experiment, "--add-repeats", 1, code=2).stderr
    )


def test_smoke_learns_alike_on_both_stacks_and_in_the_same_memory(tmp_path):
    done = bench("run", *stacks("horovod", "ddp"), "--repeat", 1, "--out", tmp_path, program=AFRESH)
    horovod, ddp = (run["peak_host_memory_bytes"] for run in show(tmp_path))
    assert horovod < 1.1 * ddp  # with glibc's thread cache it is about 1.4 times as much
    assert "Parity of horovod against ddp: identical" in done.stdout
    assert "more than 1 run of each to give an interval" in " ".join(done.stdout.split())
    questions = synthetic.generate("dev")
    abstaining = 100 * sum(not question.answers for question in questions) / len(questions)
    assert [run["quality"]["f1"] > abstaining + 15 for run in show(tmp_path)] == [True, True]


def test_low_precision(tmp_path):
    arms = stacks(
        "ddp:precision=fp16,label=a",
        "horovod:precision=fp16,label=b",
        "horovod:precision=bf16,label=c",
    )
    bench("run", *SHORT, *arms, "--set", "global_batch=4", "--repeat", 1, "--out", tmp_path)
    found, runs = compare(tmp_path, "--baseline", "a"), by_label(tmp_path)
    assert (found["b"]["parity"], found["c"]["parity"]) == ("identical", "equivalent")
    assert found["c"]["loss_drift"] > 0
    assert found["c"]["own_precision_deviation"] > 100 * found["c"]["probe_deviation"]
    skipped = sum(step["skipped"] for step in events(runs["a"]["path"], "rank-0", "step"))
    assert runs["a"]["skipped_steps"] == runs["b"]["skipped_steps"] == skipped > 0
    assert runs["c"]["skipped_steps"] == 0


def test_a_trained_model_is_only_evaluated_on_real_questions(tmp_path, data):
    settings = {"model": "deepset/tinyroberta-squad2", "data.eval": data / "squad/dev-v2.0.json"}
    settings |= {"max_steps": 0, "max_eval_examples": 61, "max_length": 192}
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    bench(
        "run", "--job", "squad2-roberta-large", "--stack", "horovod", *overrides, "--out", tmp_path
    )
    (run,) = show(tmp_path)
    assert (run["steps"], run["samples_per_second"], run["quality"]["total"]) == (0, None, 61)
    assert min(run["quality"]["HasAns_f1"], run["quality"]["NoAns_f1"]) > 65


def test_seeds_give_scores_an_interval_and_a_profile_is_no_run(tmp_path):
    done = bench("run", *SHORT, "--stack", "ddp", "--seeds", "1,2", "--profile", "--out", tmp_path)
    (trace,) = tmp_path.glob("*/profiles/1-ddp/rank-1.trace.json.gz")
    names = {
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {"step 3", "step 5", "aten::addmm"} <= names
    first, second = show(tmp_path)
    assert (first["seed"], second["seed"]) == (1, 2)
    assert first["final_loss"] != second["final_loss"]
    assert first["fingerprint"] == second["fingerprint"]
    row = next(line for line in done.stdout.splitlines() if "2 of 2" in line)
    assert len(re.findall(r"\(\S+ to \S+\)", row)) >= 2  # the speed's, too, unless it is very wide


def test_the_stacks_options_keep_the_work_and_show_in_the_bytes(tmp_path):
    arms = stacks(
        "ddp-2020:micro_batch=4",
        "ddp:static_graph=true,gradient_as_bucket_view=true,bucket_cap_mb=1,compression=bf16,"
        "gradient_checkpointing=true,prefetch=true,label=tuned",
        "horovod:sync_every_micro_batch=true,compression=fp16,groups=2,fusion_threshold_mb=8,"
        "cycle_time_ms=2,label=hvd",
    )
    small = ["--set", "global_batch=24", "--set", "micro_batch=6", "--set", "max_eval_examples=0"]
    small += ["--set", "max_grad_norm=none"]
    bench("run", *SHORT, *arms, *small, "--repeat", 1, "--out", tmp_path)
    found = compare(tmp_path, "--baseline", "ddp-2020:micro_batch=4")
    assert [each["parity"] for each in found.values()] == ["equivalent"] * 2
    assert "compression: none against fp16" in found["hvd"]["differences"]
    runs, values = show(tmp_path), 4_369_666
    (probe,) = json.loads(Path(runs[0]["path"], "run.json").read_text())["probes"]
    for step in probe["steps"]:  # nothing is clipped
        assert step["received_norm"] == pytest.approx(step["gradient_norm"], rel=1e-3)
    assert probe["steps"][-1]["received_norm"] > 256
    assert [run["reduced_bytes_per_step"] / values for run in runs] == [3 * 4, 2, 2 * 2]
    for run in runs:
        assert 0 < run["communication_seconds_per_step"] < 24 / run["samples_per_second"]
        assert run["peak_flops_share"] > 0
