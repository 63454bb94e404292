"""Worker sweeps, and what is refused or printed before a launcher starts."""

import re
import shlex

import pytest

from bench.analysis.groups import groups
from bench.analysis.results import load_results
from bench.analysis.scaling import sweeps
from bench.jobs.arms import parse_arms, per_host
from bench.planning.request import swept
from bench.report import scaling, wording
from tests.commands import invoke
from tests.made_up import HOST, write_run


def test_a_sweep_multiplies_the_arms_that_name_no_worker_count():
    arms = swept(parse_arms(["ddp", "fsdp:padding=longest", "horovod:workers=3"]), [1, 2])
    assert [(arm.label, arm.settings["workers"]) for arm in arms] == [
        ("ddp:workers=1", 1),
        ("ddp:workers=2", 2),
        ("fsdp:padding=longest,workers=1", 1),
        ("fsdp:padding=longest,workers=2", 2),
        ("horovod:workers=3", "3"),
    ]


def test_ranks_are_spread_evenly_over_as_many_hosts_as_possible():
    assert [per_host(workers, 4) for workers in (1, 2, 3, 4, 5, 6, 8, 16)] == [
        1,
        1,
        1,
        1,
        5,
        2,
        2,
        4,
    ]


def write_with_workers(results, workers, speed, repeat=1, stack="ddp", **record):
    record |= {"repeat": repeat, "workers": workers, "stack": stack}
    run = write_run(results, f"{stack}:workers={workers}", speed, **record)
    first = (run / "events/rank-0.jsonl").read_text()
    for rank in range(workers):  # the step's samples, and its digest, stay the same
        text = first.replace('"samples": 24', f'"samples": {48 // workers}')
        text = text.replace('"tokens": 900', f'"tokens": {1800 // workers}')
        text = re.sub(r'"digest": \d+', '"digest": 0', text)
        (run / f"events/rank-{rank}.jsonl").write_text(text)


def test_speed_up_and_efficiency_pair_by_repeat_and_mark_too_many_threads(tmp_path):
    for repeat, drift in enumerate((100, 200, 150), 1):
        for workers, gain in ((1, 1), (2, 1.8), (4, 2)):
            write_with_workers(tmp_path, workers, drift * gain, repeat)
    (sweep,) = sweeps(groups(load_results([tmp_path]))[0].arms.values())
    assert [point.speed_up.low for point in sweep.points] == pytest.approx([1, 1.8, 2])
    assert [point.efficiency.high for point in sweep.points] == pytest.approx([1, 0.9, 0.5])
    invoke("report", tmp_path, "--out", tmp_path / "report")
    report = (tmp_path / "report/report.md").read_text()
    assert "| ddp | 2 | 1.80 (1.80 to 1.80) | 90% (90% to 90%) |" in report
    assert "| ddp | 4 (oversubscribed) |" in report
    assert "](scaling.png)" in report


def test_the_points_of_a_sweep_may_have_micro_batches_of_their_own(tmp_path):
    for workers, micro_batch in ((1, 12), (2, 12), (3, 8)):
        write_with_workers(tmp_path, workers, 100, execution={"micro_batch": micro_batch})
    (sweep,) = sweeps(groups(load_results([tmp_path]))[0].arms.values())
    assert [point.workers for point in sweep.points] == [1, 2, 3]


def test_a_sweep_over_two_hosts_is_not_pooled_with_one_on_a_single_host(tmp_path):
    for experiment, hosts in (("near", 1), ("far", 2)):
        write_with_workers(tmp_path, 1, 100, experiment=experiment)
        write_with_workers(tmp_path, 2, 100, experiment=experiment, hosts=[HOST] * hosts)
    far, near = map(wording.setting, groups(load_results([tmp_path])))
    assert (far.startswith("2 hosts"), near.startswith("Test CPU")) == (True, True)


def test_a_sweep_that_starts_at_more_workers_has_a_perfect_line_of_its_own(tmp_path):
    for stack, counts in (("fsdp", (1, 2, 4)), ("ddp", (2, 4))):
        for workers in counts:
            write_with_workers(tmp_path, workers, 100 * workers, stack=stack)
    figure = scaling.chart(groups(load_results([tmp_path]))[0])
    dotted = [line for line in figure.axes[0].lines if line.get_linestyle() == ":"]
    assert sorted(line.get_xydata().tolist() for line in dotted) == [
        [[1, 1], [4, 4]],
        [[2, 1], [4, 2]],
    ]
    assert [text.get_text() for text in figure.legends[0].texts] == ["fsdp, from 1", "ddp, from 2"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--workers 1,1", "distinct whole numbers"),
        ("--workers 0", "distinct whole numbers"),
        ("--nnodes 2", "need --node-rank"),
        ("--nnodes 2 --node-rank 2 --master-addr 127.0.0.1", "counts from 0"),
        ("--launcher local --nnodes 2", "takes none of torchrun's options"),
        ("--sbatch-arg=--time=5", "Add --launcher slurm"),
        ("--launcher slurm", "Name one with --job"),
        ("--launcher slurm --nnodes 2 --script true", "cannot spread it over hosts"),
    ],
)
def test_options_that_cannot_work_are_refused(arguments, words):
    assert words in invoke("run", "--stack", "ddp", *arguments.split(), code=2).stderr


def test_a_script_is_submitted_without_a_job_and_each_sbatch_option_alone():
    words = ["run", "--script=true", "--launcher=slurm", "--dry-run"]
    shown = invoke(*words, "--sbatch-arg=--export=ALL,HF_TOKEN=hunter2").stdout
    assert "--job-name=bench-script" in shown and "hunter2" not in shown
    assert " --no-profile " in invoke(*words, "--no-profile").stdout
    assert "--job would change nothing" in invoke(*words, "--job=smoke", code=2).stderr
    assert "one option" in invoke(*words, "--sbatch-arg=--time=1:00 --exclusive", code=2).stderr


@pytest.mark.slow
def test_a_submission_checks_the_cache_and_its_dry_run_prints_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    arm = "ddp:env.MY_TOKEN=hunter2,label=it's"
    arguments = ["run", "--job", "smoke", "--stack", arm, "--launcher", "slurm", "--nnodes", 2]
    arguments += ["--sbatch-arg=--gpus-per-node=4", "--out", tmp_path / "results"]
    assert "bench fetch" in invoke(*arguments, code=2).stderr
    lines = invoke(*arguments, "--dry-run").stdout.splitlines()
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=4"} <= set(lines)
    assert lines[-1].endswith(" -m bench run")
    assert shlex.split(shlex.split(lines[-2])[1].removeprefix("BENCH_ARGUMENTS=")) == [
        "--job=smoke",
        "--stack=ddp:env.MY_TOKEN=<redacted>,label=it's",
        f"--out={tmp_path / 'results'}",
        "--offline",
    ]
    assert not (tmp_path / "results").exists()
