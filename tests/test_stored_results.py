"""Results that a release stored must open whole, with the same figures, in every later one."""

from pathlib import Path

import pytest

from bench.store.read import read_experiments
from tests.commands import compare, invoke, show

VERSION_1 = Path(__file__).parent / "fixtures/results-v1"


def test_format_version_1(tmp_path):
    runs = show(VERSION_1)
    assert [(run["status"], run["steps"]) for run in runs] == [
        ("interrupted", 1),
        ("interrupted", 0),
        *[("completed", 20)] * 4,
    ]
    ddp = runs[2]
    assert (ddp["label"], ddp["restarts"], ddp["quality"]["f1"]) == ("ddp", 1, 36)
    assert ddp["fingerprint"] == "d07f76ecd1f7"
    figures = [ddp[key] for key in ("samples_per_second", "train_seconds", "final_loss")]
    assert figures == pytest.approx([148.164644, 6.730522, 1.552627])
    found = compare(VERSION_1, "--baseline", "ddp")["horovod"]
    assert (found["parity"], found["repeats"]) == ("identical", 2)
    assert found["speed_ratio"] == pytest.approx(0.864, abs=1e-3)
    (experiment,) = read_experiments(VERSION_1).values()
    assert [arm.label for arm in experiment.arms] == ["ddp", "horovod"]
    assert "the same work" in invoke("report", VERSION_1, "--out", tmp_path).stdout
