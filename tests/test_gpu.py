"""What only a real GPU can show. `make gpu` runs these, and with REHEARSE=1 on the CPU.

Each test names its part, which must be among the Makefile's PARTS.
"""

import functools
import json
import os
import re
import subprocess
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.errors import BenchError
from bench.jobs.load import read_job
from bench.launch.environment import Environment
from bench.planning import models
from bench.planning.survey import Survey
from bench.plugins import references
from bench.tasks.squad.synthetic import generate
from bench.worker import packing
from bench.worker.clock import CudaClock
from tests.commands import BENCH, bench, by_label, compare, events, show, stacks
from tests.scripts.test_environments import scripts, with_triton
from tests.scripts.variants import written

HAS_GPU = torch.cuda.is_available()
REHEARSAL = bool(os.environ.get("BENCH_TEST_REHEARSE"))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no CUDA GPU")
pytestmark = [pytest.mark.slow, *([] if REHEARSAL else [needs_gpu])]

ALL = ["ddp", "horovod", "fsdp", "deepspeed", "accelerate", "trainer"]
WORKERS = min(2, torch.cuda.device_count()) or 1
JOB = ["--job", "smoke", "--set", "max_eval_examples=48", "--repeat", 1, "--workers", WORKERS]


@functools.cache
def surveyed_stacks():
    return Survey.of(Environment(), references("stack")).stacks


def installed_stacks():
    return [stack for stack in ALL if not surveyed_stacks()[stack].problem]


def skip_if_absent(stack):
    if problem := surveyed_stacks()[stack].problem:
        pytest.skip(f"{stack} cannot run here: {problem}")


def attempt(*arguments):
    """All that the command printed, whatever its exit code."""
    command = [BENCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    return done.stdout + done.stderr


@pytest.fixture(scope="module", autouse=True)
def model(tmp_path_factory):
    """With no network and no copied cache, the tests use smoke's model with random weights."""
    name = read_job("smoke").checked().recipe.model
    with pytest.MonkeyPatch.context() as patch:
        try:
            models.fetch(name)
        except BenchError:
            warnings.warn(f"{name} is not in the cache, so its weights are random.", stacklevel=1)
            patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
            write_random_bert(models.location(name))
        yield


def write_random_bert(folder):
    import transformers

    text = " ".join(f"{each.text} {each.context}" for each in generate("train")).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(set(re.findall(r"\w+|\S", text)))
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(num_hidden_layers=2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))


@pytest.mark.gpu(part="scripts")
def test_a_compiled_triton_kernel_in_bf16_does_the_same_work_unless_its_gradient_is_wrong(tmp_path):
    command = with_triton(written(tmp_path, "kernel", "kernel") + " WORDS", tmp_path / "cache")
    arms = scripts(
        plain=command.replace("WORDS", ""),
        honest=command.replace("WORDS", "triton compiles"),
        flawed=command.replace("WORDS", "triton wrong-backward"),
    )
    done = bench("check", *arms, "--set=max_steps=12", "--json", cwd=tmp_path, code=1)
    found = {each["candidate"]: each for each in json.loads(done.stdout)["comparisons"]}
    assert found["honest"]["parity"] in ("identical", "equivalent"), done.stderr
    assert [cause["kind"] for cause in found["flawed"]["causes"]] == ["backward"], done.stderr


@pytest.mark.gpu(part="packing")
@pytest.mark.parametrize("sizes", [(), (256,)], ids=["exact", "with-filler"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_packed_kernel_gives_the_outputs_and_gradients_of_padded_attention(causal, sizes):
    """Without a GPU, or before Ampere, bench's attention for one sample at a time stands in."""
    device, lengths = "cuda" if HAS_GPU else "cpu", np.array([37, 128, 1, 88])
    inputs = {name: each.to(device) for name, each in packing.inputs(lengths, 128, sizes).items()}
    real = (torch.arange(128) < torch.tensor(lengths)[:, None]).to(device)
    torch.manual_seed(0)
    # The queries, keys and values, each as (samples, tokens, heads, width).
    padded = torch.randn(3, 4, 128, 2, 64, device=device).bfloat16().requires_grad_()

    rows = padded.flatten(1, 2)[:, None, inputs[packing.SOURCES]].transpose(2, 3)
    has_flash = HAS_GPU and torch.cuda.get_device_capability() >= (8, 0)
    assert packing._has_flash_kernel(rows[2]) == has_flash
    layer = SimpleNamespace(is_causal=causal)
    found = packing._attention(layer, *rows, None, max_length_q=128, **inputs)[0]
    found = found[0, : lengths.sum()].float()

    visible = real[:, None, None, :].expand(-1, 1, 128, -1)
    right = torch.nn.functional.scaled_dot_product_attention(
        *padded.float().transpose(2, 3), visible.tril() if causal else visible
    ).transpose(1, 2)[real]

    direction = torch.randn_like(right)
    gradients = [torch.autograd.grad(each, padded, direction)[0].float() for each in (found, right)]
    for ours, theirs in [(found, right), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.gpu(part="packing")
def test_a_packed_arm_does_the_same_work_as_a_padded_one():
    arms = ["ddp:label=padded", "ddp:padding=packed,label=packed"]
    if HAS_GPU:  # only the GPU's kernel is part of the compiled graph
        arms.append("ddp:padding=packed,compile=true,label=compiled")
    is_before_ampere = HAS_GPU and torch.cuda.get_device_capability() < (8, 0)
    precision = "fp16" if is_before_ampere else "bf16"
    done = bench("check", "--job=smoke", f"--set=precision={precision}", *stacks(*arms), "--json")
    assert json.loads(done.stdout)["parity"] in ("identical", "equivalent")


@pytest.mark.gpu(part="script-timing")
def test_a_script_with_compiled_graphs_and_a_rate_in_a_tensor_is_timed(tmp_path):
    changes = [("(), 1e-3)", "(), torch.tensor(2**-10, device=device), fused=True)")]
    changes += [("fullgraph=True", 'mode="reduce-overhead"')]
    command = written(tmp_path, "kernel", "kernel", changes) + (" compiles" if HAS_GPU else "")
    arms, results = scripts(timed=with_triton(command, tmp_path / "cache")), tmp_path / "results"
    bench("run", *arms, "--set=max_steps=2000", "--repeat=1", "--out", results, cwd=tmp_path)
    (found,) = show(results)
    assert (found["steps"], found["global_batch"], found["precision"]) == (2000, 16, "bf16")
    assert not found["nvml_foreign_processes"]
    steps = events(found["path"], "rank-0", "step")
    assert {step["learning_rate"] for step in steps} == {2**-10}
    assert steps[-1]["turn"] < 50


@pytest.mark.gpu(part="script-timing")
def test_a_profile_tells_the_devices_time_from_the_hosts(tmp_path):
    changes = [("optimizer.step()", "optimizer.step(); __import__('time').sleep(0.05)")]
    command = written(tmp_path, "kernel", "kernel", changes)
    done = bench("explain", "--script", command, "--steps=30", "--repeat=1", "--json", cwd=tmp_path)
    (arm,) = json.loads(done.stdout)["arms"]
    assert arm["parts"][0]["kind"] == "host" and "sleep(0.05)" in arm["parts"][0]["text"]
    assert 0.5 < arm["idle_gpu_share"] < 1 if HAS_GPU else arm["idle_gpu_share"] is None


@needs_gpu
@pytest.mark.gpu(part="script-timing")
def test_an_update_that_is_captured_in_a_cuda_graph_is_refused(tmp_path):
    capture = """optimizer.step()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            optimizer.step()"""
    changes = [("(), 1e-3)", "(), 1e-3, capturable=True)"), ("optimizer.step()", capture)]
    command = written(tmp_path, "kernel", "kernel", changes)
    done = bench("check", "--script", command, cwd=tmp_path, code=1)
    assert "captures its optimizer's step in a CUDA graph" in " ".join(done.stderr.split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Long enough for NVML's samples."""
    results = tmp_path_factory.mktemp("results")
    bench("run", *JOB, "--set", "max_steps=1500", "--stack", "ddp", "--out", results)
    return show(results)[0]


@needs_gpu
@pytest.mark.gpu(part="meters")
def test_nvml_sees_torchs_memory_and_a_context_more(run):
    reserved, process = run["peak_gpu_memory_bytes"], run["nvml_peak_process_memory_bytes"]
    assert 0 < run["peak_gpu_allocated_bytes"] <= reserved <= run["nvml_peak_device_memory_bytes"]
    if process is not None:  # a container may hide it
        assert reserved <= process <= reserved + 3 * 2**30
    assert 0 < run["nvml_utilisation_percent"] <= 100


@needs_gpu
@pytest.mark.gpu(part="meters")
def test_the_steps_event_timers_add_up_to_the_launchers_clock(run):
    phases = events(run["path"], "launcher", "phase")
    assert [phase["name"] for phase in phases[1:3]] == ["training", "evaluation"]
    assert run["train_seconds"] == pytest.approx(phases[2]["t"] - phases[1]["t"], rel=0.03)


@needs_gpu
@pytest.mark.gpu(part="meters")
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


PRECISIONS = [
    pytest.param(name, marks=pytest.mark.gpu(part=name)) for name in ("fp32", "bf16", "fp16")
]


@pytest.fixture(scope="module", params=PRECISIONS)
def race(request, tmp_path_factory):
    """One experiment of all installed stacks. A stack that fails must not fail the others."""
    precision, results = request.param, tmp_path_factory.mktemp("race")
    if precision == "bf16" and HAS_GPU and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    if precision == "fp16" and not HAS_GPU:
        pytest.skip("fp16 needs a GPU")
    settings = [f"precision={precision}", "checkpoint_every=30", "eval_every=40"]
    settings += [] if HAS_GPU else ["max_steps=8", "checkpoint_every=4", "eval_every=4"]
    arguments = [word for setting in settings for word in ("--set", setting)]
    output = attempt("run", *JOB, *arguments, *stacks(*installed_stacks()), "--out", results)
    assert any(results.iterdir()), output
    return precision, results, output


@pytest.mark.parametrize("stack", ALL[1:])
def test_a_stack_keeps_parity(race, stack):
    skip_if_absent(stack)
    precision, results, output = race
    assert by_label(results).get(stack, {}).get("status") == "completed", output
    found = compare(results, "--baseline", "ddp")[stack]
    allowed = ("identical",) if precision == "fp32" else ("identical", "equivalent")
    assert found["parity"] in allowed, found["differences"]


@needs_gpu
def test_horovod_is_called_unfair_only_if_it_has_no_nccl(race):
    skip_if_absent("horovod")
    has_nccl = surveyed_stacks()["horovod"].versions["horovod_nccl"] != "none"
    assert ("no NCCL" not in str(by_label(race[1])["horovod"]["warnings"])) == has_nccl


@pytest.fixture(scope="module")
def checked():
    arms = [f"{stack}:workers={WORKERS},label={stack}" for stack in installed_stacks()]
    return attempt("stacks", *(word for arm in arms for word in ("--check", arm)))


@pytest.mark.gpu(part="checks")
@pytest.mark.parametrize("stack", ALL)
def test_a_stack_passes_the_check(checked, stack):
    skip_if_absent(stack)
    assert f"{stack} passes: " in checked


@pytest.mark.gpu(part="meters")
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
