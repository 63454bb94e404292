import shutil
from xml.etree import ElementTree

import pytest

from bench.analysis.intervals import anytime
from bench.store.schema import ExperimentRecord, StoredArm
from bench.store.write import write_record
from tests.commands import bench, compare, invoke
from tests.made_up import HOST, WOBBLE, probe, write_experiment, write_run

SLOWER = [0.95 * ratio for ratio in WOBBLE]
NOISY = [1.05, 0.94, 1.02, 0.96, 1.04, 0.99]


def judged(results, *arguments):
    return compare(results, "--baseline", "old", *arguments)["new"]


def metric(comparison, name):
    return next(each for each in comparison["metrics"] if each["name"] == name)


@pytest.mark.parametrize(
    ("changes", "baseline", "code", "words"),
    [
        ({}, "old", 0, "Verdict: pass"),
        ({"ratios": SLOWER}, "old", 1, "Verdict: regression"),
        ({"status": "failed"}, "old", 1, "Verdict: invalid"),
        ({}, "odl", 2, "Did you mean 'old'"),
        ({"ratios": NOISY}, "old", 3, "repeats in all would settle it"),
    ],
)
def test_each_exit_code_from_the_command_line(tmp_path, changes, baseline, code, words):
    done = bench(
        "compare", write_experiment(tmp_path, **changes), "--baseline", baseline, code=code
    )
    assert words in done.stdout + done.stderr


def test_pairing_takes_the_drift_out(tmp_path):
    found = judged(write_experiment(tmp_path, [0.9, 0.95, 1.0]))
    # By hand: the logs have mean -0.05222 and deviation 0.05269, and t is 4.3027.
    assert [found[key] for key in ("speed_ratio", "low", "high")] == pytest.approx(
        [0.9491, 0.8327, 1.0818], abs=1e-4
    )
    assert (found["baseline"], found["parity"], found["differences"]) == ("old", "identical", [])
    assert metric(found, "speed")["estimate"] == found["speed_ratio"]


def test_only_a_narrow_regression_asks_to_be_confirmed(tmp_path):
    clear = judged(write_experiment(tmp_path / "clear", SLOWER))
    narrow = judged(write_experiment(tmp_path / "narrow", [0.93 * ratio for ratio in NOISY]))
    assert (clear["verdict"], clear["repeats_needed"]) == ("regression", None)
    assert (narrow["verdict"], narrow["repeats_needed"]) == ("regression", 12)


def test_added_repeats_are_judged_by_the_confidence_sequence_as_the_advice_expects(tmp_path):
    def after(count):
        results = tmp_path / str(count)
        for repeat in range(1, count + 1):
            shared = {"repeat": repeat, "arms": ["old", "new"], "added": repeat > 4}
            write_run(results, "old", 100, **shared)
            write_run(results, "new", 100 * 1.025 ** (-1) ** repeat, **shared)
        return judged(results)

    first, sixth = after(4), after(6)
    assert first["verdict"] == sixth["verdict"] == "inconclusive"  # a t interval would pass at 6
    assert sixth["high"] == pytest.approx(anytime(0, 0.02705, 6).exp().high, rel=1e-4)
    assert after(first["repeats_needed"] + first["repeats_needed"] % 2)["verdict"] == "pass"


def test_one_repeat_has_no_interval(tmp_path):
    found = judged(write_experiment(tmp_path, [0.5]))
    assert (found["verdict"], found["low"], found["repeats_needed"]) == ("inconclusive", None, 6)


def test_each_metric_has_its_own_threshold_and_direction(tmp_path):
    write_experiment(tmp_path, SLOWER, memory=int(1.2 * 2**30))
    verdicts = {
        (): ("regression", "regression"),
        ("--threshold", "0.08"): ("pass", "regression"),
        ("--threshold", "speed=8%", "--threshold", "peak_memory=0.25"): ("pass", "pass"),
    }
    for arguments, expected in verdicts.items():
        found = judged(tmp_path, *arguments)
        assert (
            metric(found, "speed")["verdict"],
            metric(found, "peak_memory")["verdict"],
        ) == expected
    for bad in ("3", "-0.1", "nan", "sped=0.1", "f1=x"):
        assert (
            "--threshold"
            in invoke("compare", tmp_path, "--baseline", "old", "--threshold", bad, code=2).stderr
        )


@pytest.mark.parametrize(("f1", "verdict"), [(79.5, "pass"), (60.0, "inconclusive")])
def test_one_seed_gives_no_score_interval_and_holds_the_gate_only_on_a_drop(tmp_path, f1, verdict):
    found = judged(write_experiment(tmp_path, f1=f1))
    assert found["verdict"] == verdict
    assert (metric(found, "f1")["low"], metric(found, "f1")["verdict"]) == (None, "inconclusive")


def test_distinct_seeds_judge_the_score(tmp_path):
    for seed, drop in enumerate([2.0, 2.2, 1.8], 1):
        for label, f1 in (("old", 70 + 5 * seed), ("new", 70 + 5 * seed - drop)):
            write_run(tmp_path, label, repeat=seed, recipe={"seed": seed}, f1=f1)
    f1 = metric(judged(tmp_path), "f1")
    assert (f1["verdict"], f1["unit"]) == ("regression", "points")
    assert (f1["estimate"], f1["high"]) == pytest.approx((-2, -1.503), abs=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"status": "failed"},
        {"status": "interrupted"},
        {"f1": float("nan")},
        {"f1": None},
        {"step": {14: {"loss": float("nan")}}},
        {"step": {5: {"data_seconds": float("nan")}}},
        {"steps": 0},
    ],
    ids=str,
)
def test_one_failed_or_nan_repeat_never_passes(tmp_path, changes):
    write_experiment(tmp_path)
    write_run(tmp_path, "old", repeat=7)
    write_run(tmp_path, "new", repeat=7, **changes)
    assert judged(tmp_path, "--allow", "unknown")["verdict"] == "invalid"


def test_a_missing_or_damaged_candidate_never_passes(tmp_path):
    write_experiment(tmp_path)
    last = max((tmp_path / "e").iterdir(), key=lambda folder: int(folder.name))
    (last / "events/rank-1.jsonl").write_text("")
    assert "damaged" in judged(tmp_path)["reasons"][0]
    (last / "run.json").write_text("{")
    invoke("compare", tmp_path, "--baseline", "old", code=2)
    shutil.rmtree(last)
    assert judged(tmp_path)["verdict"] == "invalid"
    write_run(tmp_path, "old", experiment="later", arms=["old", "new"])
    assert judged(tmp_path)["verdict"] == "invalid"


def test_a_retry_undoes_an_interruption_but_not_a_failure(tmp_path):
    for status, verdict in (("interrupted", "pass"), ("failed", "invalid")):
        write_experiment(tmp_path / status, status=status)
        write_experiment(tmp_path / status, both={"attempt": 2})
        assert judged(tmp_path / status)["verdict"] == verdict


@pytest.mark.parametrize(
    ("changes", "parity", "text"),
    [
        ({"recipe": {"learning_rate": 1.0}}, "different", "learning_rate: 0.001 against 1.0"),
        (
            {"contents": {"model": "m", "data.train": "other", "data.eval": "e"}},
            "different",
            "data.train: the contents",
        ),
        (
            {"probes": [probe(gradient_norm=2.01)]},
            "different",
            "probe step 2 (fp32): gradient norm 2 against 2.01",
        ),
        (
            {"probes": [probe(update_norm=float("nan"))]},
            "different",
            "probe step 2 (fp32): update norm",
        ),
        (
            {
                "probes": [probe(), probe("bf16", gradient_norm=4)],
                "execution": {"precision": "bf16"},
            },
            "different",
            "(fp32 and bf16)",
        ),
        ({"step": {9: {"digest": 1}}}, "different", "step 9: samples differ"),
        ({"step": {4: {"learning_rate": 0.5}}}, "different", "step 4: learning rate"),
        ({"steps": 13}, "different", "steps: 14 against 13"),
        (
            {
                "probes": [probe(), probe("bf16", gradient_norm=1.5)],
                "execution": {"precision": "bf16"},
            },
            "equivalent",
            "precision: fp32 against bf16",
        ),
        ({"versions": {"torch": "2.1"}}, "equivalent", "torch: 2.0 against 2.1"),
        ({"env": {"NCCL_ALGO": "Ring"}}, "equivalent", "env.NCCL_ALGO: unset against Ring"),
        ({"step": {1: {"skipped": True}}}, "equivalent", "skipped steps: 0 against 1"),
        ({"probes": []}, "unknown", "no probes"),
    ],
)
def test_parity_names_what_differs_and_decides_the_verdict(tmp_path, changes, parity, text):
    found = judged(write_experiment(tmp_path, **changes))
    assert found["parity"] == parity
    assert text in found["differences"][0]
    assert (
        found["verdict"]
        == {"different": "invalid", "equivalent": "pass", "unknown": "inconclusive"}[parity]
    )


def test_a_little_drift_of_the_loss_and_a_renamed_file_are_not_differences(tmp_path):
    found = judged(
        write_experiment(tmp_path, step={9: {"loss": 0.2225}}, recipe={"data.train": "/moved"})
    )
    assert (found["parity"], found["drift_from_step"]) == ("identical", None)
    assert found["loss_drift"] == pytest.approx(0.445 - 4 / 9)


def test_allowing_a_difference_excuses_only_what_it_explains(tmp_path):
    for name, changes, allow, verdict in [
        (
            "a",
            {"recipe": {"learning_rate": 1.0}, "probes": [probe(loss=9)]},
            "learning_rate",
            "pass",
        ),
        ("b", {"recipe": {"learning_rate": 1.0, "seed": 1}}, "learning_rate", "invalid"),
        ("c", {"recipe": {"n_best": 5}, "probes": [probe(loss=9)]}, "n_best", "invalid"),
        ("d", {"probes": []}, "unknown", "pass"),
    ]:
        assert (
            judged(write_experiment(tmp_path / name, **changes), "--allow", allow)["verdict"]
            == verdict
        )


@pytest.mark.parametrize("gpu", [{"throttled": True}, {"foreign_processes": 1}], ids=str)
def test_a_disturbed_gpu_is_inconclusive(tmp_path, gpu):
    found = judged(write_experiment(tmp_path, SLOWER, both={"gpu": {}}, gpu=gpu))
    assert (found["verdict"], found["repeats_needed"]) == ("inconclusive", None)
    assert "GPU" in found["reasons"][0]


def nights(results, speeds, **changes):
    for night, speed in enumerate(speeds):
        for repeat, wobble in enumerate(WOBBLE, 1):
            write_run(
                results,
                "ddp",
                speed * wobble,
                experiment=f"{results.name}{night}",
                repeat=repeat,
                **changes,
            )
    return results


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([100], [50], "inconclusive"),
        ([100, 101, 99], [80, 81, 79], "regression"),
        ([100, 101, 99, 100], [80], "regression"),
        ([100, 101, 99], [100, 101, 100], "pass"),
        ([100, 150, 70], [90, 130, 60], "inconclusive"),
    ],
)
def test_between_experiments_the_unit_is_the_experiment(tmp_path, old, new, verdict):
    found = compare(
        nights(tmp_path / "old", old), nights(tmp_path / "new", new, versions={"torch": "2.1"})
    )["ddp"]
    assert found["verdict"] == verdict
    assert found["changed_packages"] == {"torch": {"baseline": "2.0", "candidate": "2.1"}}


def test_unlike_runs_are_refused_or_marked(tmp_path):
    old = nights(tmp_path / "old", [100, 101])
    other = nights(tmp_path / "host", [100, 101], hosts=[HOST.model_copy(update={"cores": 64})])
    assert "--allow machine" in invoke("compare", old, other, code=2).stderr
    assert "machines differ" in compare(old, other, "--allow", "machine")["ddp"]["reasons"][-1]
    sequential = nights(tmp_path / "mode", [100], mode="sequential")
    assert "modes" in invoke("compare", old, sequential, code=2).stderr
    assert (
        compare(old, nights(tmp_path / "recipe", [100], recipe={"global_batch": 96}))["ddp"][
            "verdict"
        ]
        == "invalid"
    )
    assert compare(old, write_experiment(tmp_path / "labels"))["ddp"]["verdict"] == "invalid"
    mixed = compare(tmp_path, nights(tmp_path / "new", [100, 101]))["ddp"]
    assert "Left out 4 experiments" in mixed["reasons"][-1]


def test_other_settings_are_not_pooled_and_shared_runs_count_once(tmp_path):
    accepted = nights(tmp_path / "all/accepted", [100, 101, 99])
    nights(tmp_path / "all/tonight", [90])
    assert compare(accepted, tmp_path / "all")["ddp"]["speed_ratio"] == pytest.approx(0.9, 1e-3)
    nights(tmp_path / "all/padded", [30, 31], execution={"padding": "max_length"})
    found = compare(tmp_path / "all", tmp_path / "all/tonight")["ddp"]
    assert (found["verdict"], found["parity"]) == ("regression", "identical")


def test_an_experiment_killed_before_its_first_run_is_not_passed_over(tmp_path):
    write_experiment(tmp_path)
    arm = {"stack": "ddp", "python": None, "workers": 2}
    arm |= {key: {} for key in ("env", "options", "job", "versions", "contents")}
    arms = [StoredArm(label=label, **arm) for label in ("old", "new")]
    record = ExperimentRecord(
        id="late", created="2026-02", job="job", mode="lockstep", repeats=6, host=HOST, arms=arms
    )
    write_record(tmp_path / "experiment.json", record)
    assert judged(tmp_path)["verdict"] == "invalid"
    assert "has no runs" in invoke("compare", tmp_path / "e", tmp_path, code=2).stderr


def test_horovod_without_nccl_on_a_gpu_is_not_judged(tmp_path):
    write_experiment(tmp_path, SLOWER, both={"device": "cuda"}, versions={"horovod_nccl": "none"})
    assert judged(tmp_path)["verdict"] == "inconclusive"


def test_markdown_and_junit(tmp_path):
    write_experiment(tmp_path / "r", SLOWER, both={"synthetic": True})
    files = ["--markdown", tmp_path / "v.md", "--junit", tmp_path / "v.xml"]
    invoke("compare", tmp_path / "r", "--baseline", "old", *files, code=1)
    assert (
        "| speed (ratio) | 0.950 (0.947 to 0.953) | at least 0.970 | regression |"
        in (tmp_path / "v.md").read_text()
    )
    assert "(synthetic data)" in (tmp_path / "v.md").read_text()
    root = ElementTree.parse(tmp_path / "v.xml").getroot()
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == ("4", "1", "0")
    assert root.find(".//testcase[failure]").get("name") == "speed"
