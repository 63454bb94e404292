"""What only a real GPU can show. `make gpu` runs these."""

import time

import pytest
import torch

from bench.worker.clock import CudaClock
from tests.commands import bench, by_label, compare, events, show, stacks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU"),
]
ALL = ["ddp", "horovod", "fsdp", "deepspeed", "accelerate", "trainer"]
JOB = ["--job", "smoke", "--set", "max_eval_examples=48", "--repeat", 1]
JOB += ["--workers", min(2, torch.cuda.device_count())]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Long enough for NVML's samples."""
    results = tmp_path_factory.mktemp("results")
    bench("run", *JOB, "--set", "max_steps=1500", "--stack", "ddp", "--out", results)
    return show(results)[0]


def test_nvml_sees_torchs_memory_and_a_context_more(run):
    reserved, process = run["peak_gpu_memory_bytes"], run["nvml_peak_process_memory_bytes"]
    assert 0 < run["peak_gpu_allocated_bytes"] <= reserved <= run["nvml_peak_device_memory_bytes"]
    if process is not None:  # a container may hide it
        assert reserved <= process <= reserved + 3 * 2**30
    assert 0 < run["nvml_utilisation_percent"] <= 100


def test_the_steps_event_timers_add_up_to_the_launchers_clock(run):
    phases = events(run["path"], "launcher", "phase")
    assert [phase["name"] for phase in phases[1:3]] == ["training", "evaluation"]
    assert run["train_seconds"] == pytest.approx(phases[2]["t"] - phases[1]["t"], rel=0.03)


def test_an_event_timer_counts_work_that_the_host_has_only_queued():
    clock, matrix = CudaClock(), torch.eye(8192, device="cuda")
    matrix @ matrix
    clock.drain()
    began, first = time.perf_counter(), clock.stamp()
    for _ in range(50):
        matrix @ matrix
    last = clock.stamp()
    assert not clock.reached(last)
    clock.drain()
    assert clock.seconds(first, last) == pytest.approx(time.perf_counter() - began, rel=0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_stack_keeps_parity(tmp_path, precision):
    if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    arms = [arm for arm in ALL if (arm, precision) != ("deepspeed", "fp16")]
    more = ["--set", f"precision={precision}", "--set", "checkpoint_every=30"]
    bench("run", *JOB, *more, "--set", "eval_every=40", *stacks(*arms), "--out", tmp_path)
    for found in compare(tmp_path, "--baseline", "ddp").values():
        allowed = ("identical",) if precision == "fp32" else ("identical", "equivalent")
        assert found["parity"] in allowed, found["differences"]
    assert "no NCCL" not in str(by_label(tmp_path)["horovod"]["warnings"])


def test_every_stack_passes_the_check():
    arms = [f"{arm}:workers={JOB[-1]}" for arm in ALL]
    done = bench("stacks", *(word for arm in arms for word in ("--check", arm)))
    assert done.stdout.count(" passes: ") == len(ALL)


def test_running_out_of_memory_is_a_result(tmp_path, plugins):
    bench(
        "run",
        *JOB,
        "--stack",
        "troubled:trouble=greed,at_step=1",
        "--out",
        tmp_path,
        env=plugins,
        code=1,
    )
    (found,) = show(tmp_path)
    assert found["failure"] == "out_of_memory"
    assert "Set micro_batch=" in found["error"]
