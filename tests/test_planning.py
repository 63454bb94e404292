import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.launch import auto, budget, memory
from bench.launch.turns import balanced
from bench.store.schema import Gpu
from tests.commands import bench, stacks
from tests.made_up import HOST, probe


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_balanced_order_favours_no_arm(count):
    rounds = [balanced(range(count), number) for number in range(2 * count)]
    assert set(Counter(place for order in rounds for place in enumerate(order)).values()) == {2}
    turns = [arm for order in rounds for arm in order]
    assert (
        len(
            {
                sum(n for n, turn in enumerate(turns[: 2 * count]) if turn == arm)
                for arm in range(count)
            }
        )
        == 1
    )
    twice_running = Counter(arm for n, arm in enumerate(turns) if turns[n - 1] == arm)
    assert [twice_running[arm] for arm in range(count)] == [twice_running[0]] * count


@given(
    st.floats(1, 1e5),
    st.floats(0.1, 100),
    st.floats(0.01, 100),
    st.integers(1, 10_000),
    st.none() | st.integers(1, 9),
)
def test_a_budget_plan_fits_or_is_refused(seconds, overhead, step, job_steps, wanted):
    cost = budget.Cost(overhead, step, 10.0)
    try:
        repeats, steps = budget.first_fit(seconds, cost, job_steps, wanted)
    except BenchError:
        assert (wanted or 2) * (overhead + 4 * step + 10) > 0.95 * seconds
        return
    assert repeats == wanted or (not wanted and 2 <= repeats <= 6)
    assert steps is None or 4 <= steps < job_steps
    assert repeats * (overhead + steps * step if steps else cost.whole(job_steps)) <= seconds


def test_a_budget_buys_repeats_first_and_shrinks_with_the_time_left():
    cost = budget.Cost(30, 1, 100)
    assert budget.first_fit(1200, cost, 8000, None) == (6, 160)
    assert budget.first_fit(1200, cost, 100, None) == (4, None)
    assert budget.next_steps(100, cost, 8000, 5) == 17
    assert budget.next_steps(30, cost, 8000, 5) is None


@pytest.mark.parametrize(("bf16", "precision"), [(None, "fp32"), (True, "bf16"), (False, "fp16")])
@pytest.mark.parametrize("workers", [[1], [2, 3], [16], [48, 1]])
def test_auto_is_the_same_for_all_arms_and_fits_their_workers(bf16, precision, workers):
    gpus = [] if bf16 is None else [Gpu(name="g", memory_bytes=2**34, bf16=bf16)]
    jobs = [read_job("smoke").checked()] * len(workers)
    (execution,) = {
        job.execution
        for job in auto.resolve(jobs, workers, HOST.model_copy(update={"gpus": gpus}), 8)
    }
    assert execution.precision == precision
    assert all(48 % (count * execution.micro_batch) == 0 for count in workers)


def test_arms_must_fit_the_gpu_together(monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 2**40)
    host = HOST.model_copy(update={"gpus": [Gpu(name="g", memory_bytes=16 * 2**30, bf16=True)]})
    arm = probe().model_copy(update={"gpu_memory_bytes": 5 * 2**30})
    assert memory.shortfall([arm] * 2, host) is None
    assert "22.50 GiB of GPU memory and there is 16.00 GiB" in memory.shortfall([arm] * 3, host)


@pytest.mark.slow
def test_a_dry_run_prints_the_resolved_plan_and_writes_nothing(tmp_path):
    done = bench(
        "run",
        *stacks("ddp", "horovod:workers=4"),
        "--set",
        "micro_batch=3",
        "--dry-run",
        cwd=tmp_path,
    )
    assert "the job is smoke. The full job is --job squad2-roberta-large" in done.stdout
    assert "smoke (synthetic data) on cpu, lockstep, 3 repeats" in done.stdout
    for row in (
        "workers +2 +4",
        "accumulation +8 +4",
        "precision +fp32 +fp32",
        "horovod_controller +gloo",
    ):
        assert re.search(row, done.stdout)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--stack", "horovd"], "Did you mean 'horovod'"),
        (["--stack", "absent"], "The stack absent cannot run"),
        (["--stack", "ddp:pading=longest"], "Did you mean 'padding'"),
        (["--stack", "ddp", "--set", "lr=1"], "unknown key 'lr'"),
        (["--stack", "ddp", "--workers", "5"], "set workers to one of 1, 2, 3, 4, 6"),
        (["--stack", "ddp:micro_batch=5"], "does not divide each worker's 24"),
        (["--stack", "ddp", "--set", "data.train=nowhere.json"], "'nowhere.json' does not exist"),
        (["--stack", "ddp", "--set", "data.eval=/etc"], "Cannot read /etc"),
        (["--stack", "ddp", "--set", "max_length=513"], "has only 512 positions"),
        (["--stack", "ddp:python=/nowhere"], "is not a program"),
        (["--stack", "ddp:python=/bin/false"], "cannot run a rank"),
        (["--stack", "dropping:from_step=soon"], "from_step cannot be 'soon'"),
        (["--stack", "choosy:precision=fp16"], "It has no fp16"),
        (["--stack", "ddp", "--budget", "20"], "not a duration"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_is_refused_before_any_training(tmp_path, plugins, arguments, words):
    done = bench("run", "--job", "smoke", *arguments, cwd=tmp_path, env=plugins, code=2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_and_stacks_say_what_can_run(plugins):
    text = bench("doctor", env=plugins).stdout
    assert re.search(r"stack horovod +ready \(horovod 0\.28\.1", text)
    assert re.search(r"stack absent +cannot run", text)
    text = bench("stacks", env=plugins).stdout
    assert re.search(r"ddp +yes +torch\.distributed", text)
    assert "from_step=1" in text
