"""Tests what tables, event files and line formats share: arms, clocks, checks and patterns."""

import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.importers.cells import Stamps
from tests.importers.test_formats import refused
from tests.logs import from_text, imported

BATCH = ("--set", "global_batch=10")


def speeds(runs):
    return {run["label"]: (run["status"], run["samples_per_second"]) for run in runs}


@pytest.mark.parametrize(
    ("column", "order", "arguments"),
    [
        ("run", "by step", []),
        ("kernel", "by arm", []),
        ("kernel", "by step", ["--column=arm=kernel"]),
    ],
)
def test_arms_in_one_table_are_finished_runs_under_their_own_names(column, order, arguments):
    rows = [(arm, step, time) for arm, time in (("a", 1), ("b", 2), ("c", 4)) for step in (1, 2, 3)]
    rows.sort(key=lambda row: row[order == "by step"])
    text = f"{column},step,step_time\n" + "".join("{},{},{}\n".format(*row) for row in rows)
    found = speeds(from_text(text, *BATCH, *arguments))
    assert found == {"a": ("completed", 10), "b": ("completed", 5), "c": ("completed", 2.5)}


SPELLINGS = ["%m/%d/%Y %I:%M:%S %p", "%d/%m/%Y %H:%M:%S", "%d.%m.%y %H:%M:%S", "%Y/%m/%d %H:%M:%S"]
SPELLINGS += ["%a %b %d %H:%M:%S UTC %Y", "%d %B %Y, %H:%M:%S"]


@given(
    st.dates(datetime(2020, 1, 1).date(), datetime(2030, 1, 1).date()),
    st.lists(st.integers(1, 80_000), min_size=1, max_size=8),
    st.sampled_from(SPELLINGS),
)
def test_dates_in_any_spelling_are_as_far_apart_as_they_were(day, gaps, spelling):
    stamps, start = Stamps(), datetime(day.year, day.month, day.day)
    times = [sum(gaps[:count]) for count in range(len(gaps) + 1)]
    read = [stamps.read((start + timedelta(0, time)).strftime(spelling), ".") for time in times]
    assert [each - read[0] for each in read] == times


def test_dates_that_could_be_either_way_round_are_refused(tmp_path):
    text = "step,date,loss\n1,01/03/2025 09:00,2\n2,02/05/2025 09:00,1\n"
    assert "the day or the month could be first" in refused(tmp_path, text)


def test_a_speed_that_the_logged_rate_contradicts_is_null_until_the_cause_is_known():
    text = "step,elapsed,samples_per_second\n1,1,2.5\n2,2,2.5\n"
    (run,) = from_text(text, *BATCH)
    assert run["samples_per_second"] is None
    assert "The log says 2.5" in " ".join(run["warnings"])
    for cause in "--set=workers=4", "--column=samples_per_second=":
        assert from_text(text, *BATCH, cause)[0]["samples_per_second"] == 10


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_an_evaluation_and_a_resume_are_no_part_of_the_speed():
    def row(step, seconds, **figures):
        return {"current_steps": step, "total_steps": 50, "elapsed_time": seconds, **figures}

    first = row(10, 5, loss=3), row(20, 10, loss=2), row(20, 70, eval_loss=2), row(30, 75, loss=1)
    runs = from_text(json_lines(*first, row(40, 9, loss=1), row(50, 14, loss=1)), *BATCH)
    found = [(run["status"], run["train_seconds"], run["samples_per_second"]) for run in runs]
    assert found == [("interrupted", 15, 20), ("completed", None, 20)]


def test_scores_that_are_logged_by_epoch_do_not_start_a_launch():
    rows = [({"step": 70 * n, "loss": 1 / n}, {"step": n, "val": {"acc": n}}) for n in (1, 2, 3)]
    (run,) = from_text(json_lines(*(row for pair in rows for row in pair)))
    assert (run["steps"], run["quality"]) == (210, {"val/acc": 3})


def test_an_event_files_steps_are_those_of_its_loss(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_text("notes", "text is no scalar")
        for epoch, step in enumerate(range(10, 50, 10)):
            writer.add_scalar("Loss/train", 1 / step, step, walltime=1e9 + step)
            writer.add_scalar("loss by samples", 1 / step, 512 * step, walltime=1e9 + step)
            writer.add_scalar("Accuracy/test", epoch / 4, epoch, walltime=1e9 + step + 1)
    (run,) = imported(tmp_path, *BATCH)
    found = run["steps"], run["samples_per_second"], run["final_loss"], run["quality"]
    assert found == (40, 10, 0.025, {"Accuracy/test": 0.75})


def test_ranks_that_log_the_same_steps_out_of_order_are_one_launch():
    line = "[titan] 2026-01-01 09:00:0{0},000 - root - INFO - step: {0}  loss: 2.0  memory: 1GiB\n"
    (run,) = from_text("".join(map(line.format, (1, 2, 1, 2, 3, 4, 3, 4))), *BATCH)
    assert (run["steps"], run["samples_per_second"]) == (4, 10)


def test_deepspeeds_lines_in_a_trainers_log_make_no_second_run():
    text = "epoch=0/micro_step=9/global_step=9, RunningAvgSamplesPerSec=5.0, Curr\n"
    text += "100%|#| 10/10 [00:05<00:00, 2.00it/s]\n{'loss': 1.0, 'epoch': 1.0}\n"
    assert [run["stack"] for run in from_text(text)] == ["Hugging Face Trainer"]


def test_one_timed_step_in_ten_gives_no_time():
    (run,) = from_text("".join(f"iter {n}: loss 2.0, time 90.00ms, mfu 1%\n" for n in (0, 10, 20)))
    assert (run["steps"], run["train_seconds"]) == (21, None)


def test_the_users_patterns():
    text = "it 1 loss=3 took 2s\nit 2 loss=1.5 took 3s\nvalidation: 0.75\n"
    steps = r"--pattern=^it (?P<step>\d+) loss=(?P<loss>\S+) took (?P<step_seconds>\S+)"
    (run,) = from_text(text, *BATCH, steps, r"--pattern=validation: (?P<accuracy>\S+)")
    found = run["samples_per_second"], run["final_loss"], run["quality"]
    assert found == (4, 1.5, {"accuracy": 0.75})


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(?P<step>", "not a regular expression"),
        (r"(?P<loss>\d+)", "needs a group for the step"),
        (r"(?P<step>\d+) (?P<los>\d+)", "Did you mean 'loss'?"),
        (r"epoch (?P<step>\d+)", "No line of"),
        (r"it (?P<step>\d+) (?P<loss>\S+)", "Line 2 has 'x' under 'loss'"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(tmp_path, pattern, words):
    assert words in refused(tmp_path, "it 1 2\nit 2 x\n", "--pattern", pattern)


def test_a_long_delay_is_named_and_a_job_that_was_down_has_no_speed():
    def run(*seconds):
        rows = "".join(f"{step},{time}\n" for step, time in enumerate(seconds, 1))
        return from_text(f"step,elapsed\n{rows}", *BATCH)[0]

    slow_start, down = run(7, 8, 9, 10), run(1, 2, 7203, 7204)
    assert (slow_start["samples_per_second"], down["samples_per_second"]) == (4, None)
    assert "60% of the time is a delay before step 1." in " ".join(slow_start["warnings"])


def test_a_batch_that_may_be_one_ranks_gives_no_speed_until_it_is_named():
    by_rank = "rank,step,elapsed,samples\n0,1,1,8\n0,2,2,8\n1,1,1,8\n1,2,2,8\n"
    by_size = "world_size,step,elapsed,batch_size\n4,1,1,8\n4,2,2,8\n"
    for text, column in (by_rank, "samples"), (by_size, "batch_size"):
        assert speeds(from_text(text)) == {"CSV": ("completed", None)}
        assert speeds(from_text(text, f"--column=samples={column}")) == {"CSV": ("completed", 8)}


def test_validation_rows_and_a_date_with_its_time_in_another_column():
    text = "step,split,loss,date,time\n1,train,2,05.03.2024,23:59:59\n"
    text += "2,train,1,06.03.2024,00:00:01\n2,val,3.5,06.03.2024,00:00:09\n"
    (run,) = from_text(text, *BATCH)
    assert (run["final_loss"], run["quality"], run["samples_per_second"]) == (
        1,
        {"val_loss": 3.5},
        5,
    )


def test_a_table_with_its_newest_row_first_is_refused(tmp_path):
    assert "oldest row first" in refused(tmp_path, "step,loss\n3,1\n2,2\n1,3\n")
