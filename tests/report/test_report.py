import csv
import io
import json
import re
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest

import bench as api
from bench import units
from bench.analysis.explanation import Explanation, Factor
from bench.analysis.groups import groups
from bench.analysis.pick import pick
from bench.cli.output import load
from bench.report import exports, history, plain, tables, wording
from bench.report.decision import decide
from tests.commands import BENCH, bench, compare, invoke, show
from tests.made_up import HOST, JOB, WOBBLE, probe, write_experiment, write_run

MODEL = JOB.recipe.model
CHARTS = ["headline", "speed-quality", "slowdowns", "throughput", "loss", "memory", "eta"]
CHARTS += ["wall-clock"]


def report(results, *arguments):
    out = results / "report"
    invoke("report", results, "--out", out, *arguments)
    return out


def test_the_report_has_all_its_files_and_stands_alone(tmp_path):
    out = report(write_experiment(tmp_path, [1.2 * ratio for ratio in WOBBLE]))
    html = (out / "index.html").read_text()
    order = ["<h1>Use new: it is 20% faster than old", "With 95% confidence", "<picture"]
    order += ["Speed against EM and F1", "Throughput"]
    assert sorted(order, key=html.index) == order
    assert "Host memory" in html
    assert "Tuned EM/F1" in html
    assert [link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', html)] == ["data:"] * len(
        CHARTS
    )
    for name in CHARTS:
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert ElementTree.parse(out / f"{name}.svg").getroot().tag.endswith("svg")
        assert f"({name}.png)" in (out / "report.md").read_text()
    assert json.loads((out / "summary.json").read_text()) == show(tmp_path)
    with (out / "summary.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["label"], row["quality.f1"], row["peak_gpu_memory_bytes"]) == ("old", "80.0", "")


def test_the_flat_tables_hold_each_run_against_the_baseline(tmp_path):
    write_experiment(tmp_path, [1.2 * ratio for ratio in WOBBLE])
    found = compare(tmp_path, "--baseline", "old")["new"]
    expected = [found[key] for key in ("speed_ratio", "low", "high")]
    columns = ["speed_ratio", "speed_ratio_low", "speed_ratio_high"]
    written = pd.read_csv(io.StringIO(plain.summaries_csv(load([tmp_path]))))
    for table in (api.load(tmp_path), written):
        old, new = table.iloc[0], table.iloc[1]
        assert list(new[columns]) == pytest.approx(expected) and old[columns].isna().all()
        assert (new["baseline"], new["parity"]) == ("old", "identical")


def test_an_interrupted_repeat_voids_the_gate_but_not_the_report(tmp_path):
    write_experiment(tmp_path, [1.2 * ratio for ratio in WOBBLE])
    write_run(tmp_path, "old", status="interrupted", repeat=7, arms=["old", "new"])
    assert compare(tmp_path, "--baseline", "old")["new"]["verdict"] == "invalid"
    text = (report(tmp_path) / "report.md").read_text()
    assert text.startswith("# Use new") and "from 6 runs of each" in text
    assert "Repeat 7 of e is unfinished, and is left out." in text


def test_no_table_has_an_empty_row_or_column_or_a_wide_absolute_interval(tmp_path):
    (group,) = groups(load([write_experiment(tmp_path, [0.9, 1.1], both={"f1": None})]))
    arms = tables.arms(group, pick(group))
    assert [row[1] for row in arms.rows if row[0] == "old"] == ["keep for now"]
    assert [row[arms.header.index("Samples/s")] for row in arms.rows] == ["141", "141"]
    for table in (arms, tables.efficiency(group), tables.runs(group.runs)):
        lines = [*(row[1:] for row in table.rows), *zip(*table.rows, strict=True)]
        assert {units.UNKNOWN} not in map(set, lines)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"both": {"job": "smoke"}}, f"smoke with {MODEL}"),
        ({"both": {"job": "smoke", "recipe": {"model": "a/big"}}}, "smoke with a/big"),
        ({"recipe": {"model": "a/big"}}, f"job with {MODEL} and a/big"),
        ({"both": {"recipe": {"pretrained": False}}}, f"{MODEL} from random weights"),
    ],
)
def test_the_job_is_named_with_its_model(tmp_path, changes, words):
    (group,) = groups(load([write_experiment(tmp_path, **changes)]))
    assert words in wording.context(group)


def test_arms_on_the_same_hardware_are_held_against_one_peak(tmp_path):
    step = {n: {"flops": 10**9} for n in range(1, 15)}
    for label, peak, precision in (("a", 16e9, "fp32"), ("b", 8e9, "fp32"), ("c", 40e9, "bf16")):
        probes = [probe().model_copy(update={"peak_flops_per_second": peak})]
        write_run(tmp_path, label, 96, step=step, probes=probes, execution={"precision": precision})
    (group,) = groups(load([tmp_path]))
    row = ["Share of the matrix-product peak", "25.0%", "25.0%", "10.0%"]
    assert row in tables.efficiency(group).rows


def test_the_interval_of_a_percentage_ends_at_0_and_100(tmp_path):
    for seed, f1 in enumerate((40, 98), 1):
        write_run(tmp_path, "a", f1=f1, repeat=seed, recipe={"seed": seed})
    (group,) = groups(load([tmp_path]))
    assert "69.00 (0.00 to 100.00)" in tables.arms(group, pick(group)).rows[0]


def test_unlike_runs_are_grouped_and_like_ones_meet(tmp_path):
    write_run(tmp_path, "a", 100, experiment="1")
    write_run(tmp_path, "b", 200, experiment="2")
    write_run(tmp_path, "a", 900, experiment="3", recipe={"max_length": 64})
    write_run(tmp_path, "a", 800, experiment="4", hosts=[HOST.model_copy(update={"cpu": "other"})])
    write_run(tmp_path, "a", 700, experiment="5", mode="sequential")
    found = groups(load([tmp_path]))
    speeds = [[round(arm.speed.estimate) for arm in group.arms.values()] for group in found]
    assert speeds == [[700], [800], [900], [100, 200]]
    assert "separate experiments give no interval" in decide(found[-1]).text


def test_a_shortened_run_shows_a_projection_and_no_stale_score_chart(tmp_path):
    out = report(write_experiment(tmp_path))
    write_experiment(tmp_path / "short", experiment="s", both={"job_steps": 90_000, "f1": None})
    invoke("report", tmp_path / "short", "--out", out)
    text = (out / "report.md").read_text()
    assert "(shortened)" in text
    assert re.search(r"full job's 90,000 steps in 8\.49 h \(\S+ h to \S+ h\)", text)
    assert (out / "projection.png").exists()
    assert not (out / "speed-quality.png").exists()


def test_history_marks_each_shift_with_what_changed(tmp_path):
    for night, (ratio, torch) in enumerate(
        [(1, "2.0")] * 4 + [(0.7, "2.1")] * 4 + [(0.63, "2.2")] * 4
    ):
        write_experiment(
            tmp_path, [ratio, 1.002 * ratio], experiment=f"n{night}", versions={"torch": torch}
        )
    out = report(tmp_path)
    text = (out / "report.md").read_text()
    assert "speed over old shifted by -30.0% on 2026-01-01; torch 2.0 to 2.1" in text
    assert "speed over old shifted by -10.0% on 2026-01-01; torch 2.1 to 2.2" in text
    assert "History of old: " not in text
    assert (out / "history-2.png").exists()


def test_every_ratio_leaves_out_the_repeats_that_the_verdict_does(tmp_path):
    for night in ("1", "2"):
        write_experiment(tmp_path, [1.0, 1.002], experiment=night)
        write_run(tmp_path, "old", 100, experiment=night, repeat=3)
        write_run(tmp_path, "new", 168, experiment=night, repeat=3, alone=True)
    (group,) = groups(load([tmp_path]))
    (exported,) = (each for name, each in exports.bencher([group]).items() if "new" in name)
    factor = Factor.of("stack", "old", "new", group.experiments[-1], [])
    ratios = {
        "verdict": compare(tmp_path, "--baseline", "old")["new"]["speed_ratio"],
        "history": history.tracks(group, "new")[1].values[0].estimate,
        "explain": Explanation([factor], factor).product.estimate,
        "export": exported["speed-ratio"]["value"],
    }
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.002**0.5))


def test_history_has_no_ratio_for_a_night_of_different_work(tmp_path):
    for night, (ratio, step) in enumerate([(1.0, None), (2.0, {3: {"digest": 1}}), (1.1, None)]):
        write_experiment(tmp_path, [ratio], experiment=f"n{night}", step=step)
    (group,) = groups(load([tmp_path]))
    ratios = history.tracks(group, "new")[1].values
    assert [each.estimate for each in ratios] == pytest.approx([1.0, 1.1])


@pytest.mark.parametrize("seconds", [3, 30, 400])
@pytest.mark.parametrize("began", [0.0, 0.3, 0.9])
def test_throughput_counts_the_steps_that_share_a_time_stamp(tmp_path, seconds, began):
    """Eight steps of 32 samples a second, stamped in whole seconds."""
    rows = [f"{n},{1_800_000_000 + int(began + n / 8)}" for n in range(1, 8 * seconds + 2)]
    (tmp_path / "log.csv").write_text("\n".join(["step,timestamp", *rows, ""]))
    invoke("import", tmp_path / "log.csv", "--set", "global_batch=32", "--out", tmp_path / "runs")
    (run,) = load([tmp_path / "runs"])
    assert set(run.curves.samples_per_second.y) == {256}


def test_failed_and_empty_runs_are_reported(tmp_path):
    write_run(tmp_path, "a", steps=0, status="failed", arms=["a", "never ran"])
    assert "rank 1: it broke" in (report(tmp_path) / "index.html").read_text()


def test_a_label_stays_text(tmp_path):
    label = "=<script>$\\x$|[a](b)\x1b[31m東"
    write_run(tmp_path, "_old")
    write_run(tmp_path, label)
    out = report(tmp_path)
    assert "<script>" not in (out / "index.html").read_text() + (out / "report.md").read_text()
    assert "\\|\\[a\\]" in (out / "report.md").read_text()
    assert ",'=<script>" in (out / "summary.csv").read_text()
    assert "\x1b" not in bench("show", tmp_path).stdout
    invoke("compare", tmp_path, "--baseline", "_old", "--junit", out / "j.xml", code=3)
    assert "<script>" in ElementTree.parse(out / "j.xml").find("testsuite").get("name")


def test_no_control_character_is_written_or_shown(tmp_path):
    dirt = "\x00\x07\x1b\r\x7f\x9b\u202e\udc80"
    write_run(tmp_path, "a")
    write_run(tmp_path, "b", status="failed")
    for file in [*tmp_path.rglob("run.json"), *tmp_path.rglob("launcher.jsonl")]:
        text = file.read_text()
        for word in ("it broke", MODEL):
            text = text.replace(word, json.dumps(f"{dirt[:-1]}=1+{word}")[1:-1])
        file.write_text(text.replace("rank 1: ", json.dumps(dirt[-1])[1:-1]))
    out = report(tmp_path)
    files = ["--junit", out / "junit.xml", "--markdown", out / "verdict.md"]
    texts = [invoke("compare", tmp_path, "--baseline=a", *files, code=1).stdout]
    texts.append(invoke("show", tmp_path).stdout)
    texts += [file.read_bytes().decode() for file in out.iterdir() if file.suffix != ".png"]
    for text in texts:
        assert not set(dirt) & set(text.replace("\r\n", "\n"))
    assert "it broke" in (out / "index.html").read_text()
    assert "it broke" in (out / "summary.csv").read_text()


def test_exports(tmp_path):
    write_experiment(tmp_path, [0.9, 0.95, 1.0])

    def export(*arguments):
        return json.loads(invoke("export", tmp_path, "--format", *arguments).stdout)

    ratio = export("bencher")[f"job with {MODEL} / new"]["speed-ratio"]
    assert ratio == pytest.approx(
        {"value": 0.9491, "lower_value": 0.8327, "upper_value": 1.0818}, abs=1e-4
    )
    higher = export("github-action-benchmark")
    assert all(
        {"name", "unit", "value"} <= entry.keys() <= {"name", "unit", "value", "range", "extra"}
        for entry in higher
    )
    assert {entry["unit"] for entry in higher} == {"samples/s", "times old", "points"}
    lower = export("github-action-benchmark", "--direction", "lower")
    assert [entry["value"] for entry in lower] == pytest.approx([2**30] * 2)


def test_a_built_in_job_keeps_its_series_and_two_models_never_share_one(tmp_path):
    recipes = [{}, {"pretrained": False}]
    recipes += [{"model": name} for name in ("a/big", "b/big", "/x/final", "/y/final")]
    for number, recipe in enumerate(recipes):
        own = {"recipe": recipe, "contents": {"model": f"digest{number}"}}
        write_run(tmp_path, "ddp", 100 + number, job="smoke", experiment=f"e{number}", **own)
    exported = json.loads(invoke("export", tmp_path, "--format", "bencher").stdout)
    assert {name: round(each["throughput"]["value"]) for name, each in exported.items()} == {
        "smoke / ddp": 100,
        f"smoke with {MODEL} from random weights / ddp": 101,
        "smoke with a/big / ddp": 102,
        "smoke with b/big / ddp": 103,
        "smoke with final@digest4 / ddp": 104,
        "smoke with final@digest5 / ddp": 105,
    }


def test_the_main_job_names_its_model_everywhere(tmp_path):
    model = "FacebookAI/roberta-large"
    write_experiment(tmp_path, both={"job": "squad2-roberta-large", "recipe": {"model": model}})
    (group,) = groups(load([tmp_path]))
    assert f"squad2-roberta-large with {model}" in wording.context(group)
    assert {run["model"] for run in show(tmp_path)} == {model}
    found = compare(tmp_path, "--baseline", "old")["new"]
    assert (found["job"], found["model"]) == ("squad2-roberta-large", model)
    assert model in invoke("compare", tmp_path, "--baseline", "old").stdout


def imported_by(*arguments):
    done = bench(*arguments, program=[sys.executable, "-X", "importtime", BENCH])
    return {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy_and_readers_never_import_torch(tmp_path):
    assert not imported_by("--help") & {"numpy", "pydantic", "rich", "scipy", "matplotlib", "torch"}
    write_run(tmp_path, "a")
    (tmp_path / "p.json").write_text('{"dev-0": ""}')
    for arguments in (
        ["show", tmp_path],
        ["report", tmp_path, "--out", tmp_path / "out"],
        ["score", "synthetic:dev", tmp_path / "p.json", "--subset"],
    ):
        modules = imported_by(*arguments)
        assert "bench" in modules
        assert not modules & {"torch", "transformers"}


def test_a_series_keeps_its_name_on_a_night_when_the_budget_shortens_the_job(tmp_path):
    for night, job_steps in ("whole", 14), ("shortened", 1000):
        write_run(tmp_path / night, "ddp", job="smoke", job_steps=job_steps)
        assert show(tmp_path / night)[0]["shortened"] == (night == "shortened")
        exported = invoke("export", tmp_path / night, "--format", "bencher").stdout
        assert list(json.loads(exported)) == ["smoke / ddp"]
