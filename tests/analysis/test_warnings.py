"""What may have distorted a measurement is said by the run, the verdict and the report."""

import pytest

from bench.analysis.cautions import slowing_switches
from bench.analysis.groups import groups
from bench.cli.output import load
from bench.jobs.arms import is_safe_to_store
from bench.report import tables
from bench.report.sentences import sentence
from tests.commands import compare, invoke
from tests.made_up import write_experiment


@pytest.mark.parametrize(
    ("name", "slow", "harmless"),
    [
        ("HOROVOD_TIMELINE", "trace.json", ""),
        ("HOROVOD_AUTOTUNE", "1", "0"),
        ("CUDA_LAUNCH_BLOCKING", "1", "0"),
        ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", "INFO"),
        ("NCCL_DEBUG", "trace", "INFO"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "0"),
        ("MKL_VERBOSE", "2", "0"),
        ("ONEDNN_VERBOSE", "all", "none"),
    ],
)
def test_a_switch_draws_a_warning_only_when_it_is_on(name, slow, harmless):
    (warning,) = slowing_switches({name: slow, "OMP_NUM_THREADS": "1"})
    assert sentence(warning).startswith(f"{name}={slow} is set")
    assert slowing_switches({name: harmless}) == []
    assert is_safe_to_store(name, slow), "a run must record it for its verdict to see it"


THREADS = "new has more threads than there are cores (2)."
OLD_ENV = {"python": "/old/python", "packages": {"torch": "2.0"}, "gpu": {}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"both": {"notes": [THREADS]}}, THREADS),
        (
            {"both": {"controls": {"inherited_variables": {"HOROVOD_TIMELINE": "t.json"}}}},
            "HOROVOD_TIMELINE=t.json is set",
        ),
        ({"env": {"CUDA_LAUNCH_BLOCKING": "1"}}, "new: CUDA_LAUNCH_BLOCKING=1 is set"),
        ({"gpu": {"energy_joules": 500.0}}, "new: The GPU's energy counter gives much less"),
        ({"gpu": {"power_watts": 100.0}}, "new: The GPU's energy counter gives much more"),
        (
            {"both": OLD_ENV, "python": "/new/python"},
            "/new/python and /old/python have the same packages at the same versions. ",
        ),
        (
            {"both": OLD_ENV, "python": "/new/python", "packages": {"torch": "2.0", "pip": "1"}},
            "/new/python and /old/python have the same packages at the same versions, apart from "
            "1 package in only one (pip)",
        ),
    ],
)
def test_a_warning_reaches_the_verdict_and_the_report_once(tmp_path, changes, words):
    results = write_experiment(tmp_path / "results", **changes)
    found = compare(results, "--baseline", "old")["new"]
    (warning,) = found["warnings"]
    assert warning.startswith(words)
    assert (found["verdict"], found["reasons"]) == ("pass", [warning])
    text = invoke("compare", results, "--baseline", "old", "--markdown", tmp_path / "v.md").stdout
    assert text.count(words) == (tmp_path / "v.md").read_text().count(words) == 1
    (group,) = groups(load([results]))
    assert tables.warnings(group) == [warning]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"python": "/new/python", "packages": {"torch": "2.1"}},
        {"python": "/new/python", "versions": {"torch": "2.0+cu128"}},
        {"controls": {"inherited_variables": {"MKL_VERBOSE": "1"}}, "env": {"MKL_VERBOSE": "0"}},
        {"gpu": {"power_capped": True}},
    ],
    ids=str,
)
def test_a_sound_experiment_draws_none(tmp_path, changes):
    found = compare(write_experiment(tmp_path, both=OLD_ENV, **changes), "--baseline", "old")["new"]
    assert (found["verdict"], found["reasons"]) == ("pass", [])


@pytest.mark.parametrize("power_capped", [None, False])
def test_throttling_in_an_earlier_releases_run_may_be_only_the_power_cap(tmp_path, power_capped):
    gpu = {"throttled": True, "power_capped": power_capped}
    found = compare(write_experiment(tmp_path, both={"gpu": {}}, gpu=gpu), "--baseline", "old")
    assert found["new"]["verdict"] == "inconclusive"
    assert ("power cap" in found["new"]["reasons"][0]) == (power_capped is None)
