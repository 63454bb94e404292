"""`bench check --save` and `--baseline`, and the stored format of a record."""

import json
import sys
import zipfile

import pytest

from bench.analysis.pairing import compare_probed
from bench.analysis.results import load_results
from bench.store import records
from tests.commands import ROOT, bench, invoke
from tests.scripts.variants import written

STORED = ROOT / "tests/fixtures/record-v1.bench"
"""Of a model with the shapes of SmolLM2-135M and random weights, trained on random tokens."""
SCRIPT = f"--script={sys.executable}"
OTHER_WEIGHTS = [("manual_seed(0)", "manual_seed(1)")]
SAME_ROWS = ("rows = T", "torch.manual_seed(2); rows = T")


def test_format_version_1(tmp_path):
    run = records.unpack(STORED, tmp_path)
    sizes = (each.shape for each in run.observed.parameters.values())
    assert sum(shape[0] * (shape[1:] or [1])[0] for shape in sizes) == 134_515_008
    assert STORED.stat().st_size < 10**6
    (old,), (new,) = load_results([tmp_path]), load_results([tmp_path])
    found = compare_probed(old, new).parity
    assert (found.level, found.measured.probed_steps) == ("identical", 4)
    assert found.measured.as_written_steps >= 6


def archive(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as made:
        for name, content in members.items():
            made.writestr(name, content)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: None, "Cannot read"),
        (lambda file: file.write_text("version https://git-lfs"), "is no record"),
        (lambda file: file.write_bytes(STORED.read_bytes()[:-99]), "is no record, or is damaged"),
        (lambda file: archive(file, {"data.pkl": ""}), "is no record"),
        (lambda file: archive(file, {"run.json": '{"format_version": 99}'}), "Upgrade bench"),
        (lambda file: archive(file, {"run.json": " " * (2**26 + 1)}), "more than 64 MiB of JSON"),
    ],
)
def test_a_bad_record_is_refused_by_its_own_name(tmp_path, make, message):
    make(file := tmp_path / "golden.bench")
    printed = " ".join(invoke("check", SCRIPT, "--baseline", file, code=2).output.split())
    assert message in printed and "golden.bench" in printed


def test_a_member_with_a_foreign_path_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(STORED) as stored:
        members = {"run.json": stored.read("run.json"), "../outside": "", "tapes/tape-0.pt": ""}
    archive(tmp_path / "record", members)
    records.unpack(tmp_path / "record", tmp_path / "inside")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["inside", "record", "run.json"]


def test_saving_never_replaces_another_kind_of_file(tmp_path):
    (file := tmp_path / "train.py").write_text("work")
    assert "is no record" in invoke("check", SCRIPT, "--save", file, code=2).output
    assert file.read_text() == "work"
    archive(file, {"run.json": '{"lr": 0.1}'})
    assert "is no record" in invoke("check", SCRIPT, "--save", file, code=2).output
    records.require_free(STORED)


def checked(folder, changes, *words, code=0):
    command = written(folder, "tiny", "train", [SAME_ROWS, *changes])
    done = bench("check", "--script", command, "--set=max_steps=8", *words, "--json", code=code)
    return json.loads(done.stdout)["comparisons"][0]


@pytest.mark.slow
def test_a_record_passes_its_script_names_a_change_and_says_what_it_lacks(tmp_path):
    checked(tmp_path, [], "--save", file := tmp_path / "golden.bench")
    with zipfile.ZipFile(file) as saved:
        assert sorted(saved.namelist()) == ["rows.json", "run.json", "steps.jsonl"]
        assert str(ROOT) + '"' not in saved.read("run.json").decode()
    assert checked(tmp_path, [], "--baseline", file)["parity"] == "identical"
    summed = [("model(inputs), targets)", 'model(inputs), targets, reduction="sum")')]
    assert (
        checked(tmp_path, summed, "--baseline", file, code=1)["causes"][0]["kind"] == "loss_scale"
    )
    found = checked(tmp_path, OTHER_WEIGHTS, "--baseline", file, code=3)
    assert "--full" in " ".join(found["differences"])


@pytest.mark.slow
def test_a_full_record_aligns_a_script_with_other_initial_weights(tmp_path):
    checked(tmp_path, [], "--save", file := tmp_path / "golden.bench", "--full")
    assert checked(tmp_path, OTHER_WEIGHTS, "--baseline", file)["parity"] == "equivalent"
