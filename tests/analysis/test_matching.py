"""`bench compare OLD NEW` over several jobs, models, recipes and settings."""

import itertools
from xml.etree import ElementTree

import pytest

import bench
from tests.commands import invoke
from tests.made_up import HOST, JOB, write_run

_experiments = itertools.count()
A, B, C = ({"job": name, "recipe": {"max_length": 64 + n}} for n, name in enumerate("abc"))
BIG = {"recipe": {"model": "x/big"}, "contents": {"model": "big"}}
PADDED = {"execution": {"padding": "max_length"}}


def write_sides(results, old, new):
    """Two experiments for each entry, whose `speed` and `label` may be given too."""
    for side, entries in (("old", old), ("new", new)):
        for entry, drift in itertools.product(entries, (1, 1.002)):
            own = {"label": "ddp", "experiment": f"e{next(_experiments)}"} | entry
            write_run(results / side, **own | {"speed": drift * own.get("speed", 100)})
    return results / "old", results / "new"


def judged(results, old, new, allow=()):
    found = bench.compare(*write_sides(results, old, new), allow=allow)["comparisons"]
    return {each["name"].removeprefix("ddp against ddp"): each for each in found}


def verdicts(found):
    return {name: each["verdict"] for name, each in found.items()}


@pytest.mark.parametrize(
    ("slow", "steady", "names"),
    [
        (A, B, ["a", "b"]),
        ({"job": "a"}, {"job": "b"}, ["a", "b"]),
        (
            BIG,
            {"contents": {"model": "m"}},
            ["job (model=x/big)", f"job (model={JOB.recipe.model})"],
        ),
        (
            {"recipe": {"max_length": 64}},
            {"recipe": {"max_length": 96}},
            ["job (max_length=64)", "job (max_length=96)"],
        ),
        (PADDED, {}, ["job (padding=max_length)", "job (padding=longest)"]),
        ({"mode": "sequential"}, {}, ["job (mode=sequential)", "job (mode=lockstep)"]),
    ],
)
def test_the_earlier_of_two_workloads_is_judged_too(tmp_path, slow, steady, names):
    found = judged(tmp_path, [slow, steady], [slow | {"speed": 50}, steady])
    assert verdicts(found) == {f" on {names[0]}": "regression", f" on {names[1]}": "pass"}
    assert [each["speed_ratio"] for each in found.values()] == pytest.approx([0.5, 1])


def test_each_format_tells_the_comparisons_apart(tmp_path):
    files = ["--markdown", tmp_path / "v.md", "--junit", tmp_path / "v.xml"]
    sides = write_sides(tmp_path, [A, B], [A | {"speed": 50}, B])
    text = invoke("compare", *sides, *files, code=1).stdout
    for heading in ("ddp on a, new against old: regression", "ddp on b, new against old: pass"):
        assert heading in text
        assert f"### {heading}" in (tmp_path / "v.md").read_text()
    suites = ElementTree.parse(tmp_path / "v.xml").getroot()
    assert {suite.get("name"): suite.get("failures") for suite in suites} == {
        "ddp against ddp on a": "1",
        "ddp against ddp on b": "0",
    }


def test_what_only_one_side_has_is_named(tmp_path):
    (found,) = judged(tmp_path, [A, B], [A, C, A | {"label": "fsdp"}]).values()
    assert (found["job"], found["verdict"]) == ("a", "pass")
    assert found["reasons"] == [
        "Left out 2 experiments of ddp that only OLD has: b.",
        "Left out 2 experiments of ddp that only NEW has: c.",
        "Left out 2 experiments of fsdp that only NEW has: a.",
    ]


def test_an_arm_that_one_job_has_lost_is_invalid(tmp_path):
    found = judged(tmp_path, [A, B], [A, B | {"label": "fsdp"}])
    assert verdicts(found) == {" on a": "pass", " on b": "invalid"}


def test_each_setting_finds_its_own_baseline_when_all_have_changed(tmp_path):
    tuned = {"env": {"NCCL_ALGO": "Ring"}}
    old, new = [PADDED | {"speed": 40}, {}], [tuned, PADDED | tuned | {"speed": 20}]
    ratios = [each["speed_ratio"] for each in judged(tmp_path, old, new).values()]
    assert ratios == pytest.approx([1, 0.5])


def test_the_latest_settings_are_judged_even_beside_an_exact_match(tmp_path):
    found = judged(tmp_path, [{}], [{}, PADDED | {"speed": 50}])
    assert list(verdicts(found).values()) == ["pass", "regression"]


def test_earlier_runs_on_another_machine_are_named_and_do_not_stop_the_gate(tmp_path):
    elsewhere = {"hosts": [HOST.model_copy(update={"cores": 64})]}
    (found,) = judged(tmp_path, [{}], [elsewhere, {}]).values()
    assert found["verdict"] == "pass"
    assert "only NEW has: job (machine=Test CPU, 64 cores" in found["reasons"][0]


@pytest.mark.parametrize(("allow", "verdict"), [((), "invalid"), (["max_length"], "regression")])
def test_a_job_whose_recipe_has_changed_is_not_passed_over(tmp_path, allow, verdict):
    changed = A | {"recipe": {"max_length": 32}, "speed": 50}
    found = judged(tmp_path, [A, B], [changed, B], allow)
    assert verdicts(found) == {" on a (max_length=32)": verdict, " on b": "pass"}


def test_renamed_jobs_are_matched_by_their_recipes(tmp_path):
    found = judged(tmp_path, [A, B], [A | {"job": "x", "speed": 50}, B | {"job": "y"}])
    assert verdicts(found) == {" on x": "regression", " on y": "pass"}
