"""Two hosts under torchrun and under Slurm, held against one."""

import os
import re
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from bench.store import checkpoints
from tests.cluster import machines
from tests.commands import (
    BENCH,
    FORKING,
    ROOT,
    SHORT,
    answers,
    bench,
    by_label,
    compare,
    events,
    invoke,
    losses,
    running,
    show,
    stacks,
    wait_for,
)

pytestmark = pytest.mark.slow
JOB = [*SHORT, "--set", "threads=1", "--repeat", 1]
BOTH = stacks("ddp", "horovod")
SLOW = "troubled:seconds=4,at_step=4,label=victim"
"""DDP, with time to be killed after a checkpoint."""


@pytest.fixture(scope="module")
def hosts():
    with machines.two_hosts() as found:
        invoke("fetch", "--job", "smoke")  # they reach only each other
        yield found


@pytest.fixture(scope="module")
def alone(hosts, tmp_path_factory):
    results = tmp_path_factory.mktemp("alone")
    bench("run", *JOB, "--stack", "ddp", "--out", results)
    return show(results)[0]


@contextmanager
def on_both(hosts, folder, *arguments, second_env=None):
    """The same command, each in a folder of its own."""
    with ExitStack() as stack:
        started = []
        for node, host in enumerate(hosts):
            (folder / f"host{node}").mkdir(exist_ok=True)
            meeting = ["--nnodes", 2, "--node-rank", node, "--master-addr", machines.ADDRESSES[0]]
            program = [*host.enter, "env", "-C", folder / f"host{node}", BENCH]
            log = folder / f"log{node}"
            env = {"PYTHONPATH": FORKING, "BENCH_CLUSTER_SECRET": "correct horse"}
            env |= (node and second_env) or {}
            started.append(
                stack.enter_context(
                    running(*arguments, *meeting, log=log, env=env, program=program)
                )
            )
        yield started


def codes(processes, folder, seconds=400):
    found = [process.wait(seconds) for process in processes]
    print(*(log.read_text() for log in sorted(folder.glob("log*"))), sep="\n")
    return found


def rank_after_checkpoint(results, pattern, rank):
    (saved,) = wait_for(lambda: list(results.glob(f"*/{pattern}/checkpoints/step-*3")), 400)
    return psutil.Process(events(saved.parent.parent, f"rank-{rank}", "start")[0]["pid"])


def no_process_but(hosts, before=(frozenset(), frozenset())):
    return wait_for(lambda: [host.processes() for host in hosts] == list(before), 20)


@pytest.fixture(scope="module")
def over_a_slow_link(hosts, tmp_path_factory):
    """At 100 Mbit/s. A rank of the first arm is killed on the second host, and it is resumed."""
    folder = tmp_path_factory.mktemp("hosts")
    results, seen = folder / "host0/results", {}
    for host in hosts:
        host.call("tc qdisc add dev wire root tbf rate 100mbit burst 256kb latency 100ms")
    with on_both(hosts, folder, "run", *JOB, *BOTH, "--set", "checkpoint_every=3") as both:
        rank = rank_after_checkpoint(results, "1-ddp-r1", 1)
        assert rank.pid in hosts[1].processes()
        seen["listening"] = hosts[0].call("ss --listening --tcp --numeric --no-header")
        rank.kill()
        seen["codes"] = codes(both, folder)
    seen |= {"killed": show(results), "log": (folder / "log1").read_text(), "results": results}
    seen["left"] = no_process_but(hosts)
    seen["second folder"] = list((folder / "host1").iterdir())
    with on_both(hosts, folder, "resume", results) as both:
        assert codes(both, folder) == [0, 0]
    for host in hosts:
        host.call("tc qdisc delete dev wire root")
    return seen


def test_killing_a_rank_on_one_host_fails_the_run_on_both(over_a_slow_link):
    ddp, horovod = over_a_slow_link["killed"]
    assert (over_a_slow_link["codes"], over_a_slow_link["left"]) == ([1, 1], True)
    assert (ddp["status"], horovod["status"]) == ("failed", "completed")
    assert re.match(r"on host 1 \(.*\), rank 1 was killed by signal 9", ddp["error"])
    assert "ddp (repeat 1) failed" in over_a_slow_link["log"]


def test_two_hosts_give_the_losses_of_one_in_one_run_folder(over_a_slow_link, alone):
    assert over_a_slow_link["second folder"] == []
    for run in show(over_a_slow_link["results"]):
        assert (run["status"], run["host_count"], run["mode"]) == ("completed", 2, "lockstep")
        assert (losses(run), answers(run)) == (losses(alone), answers(alone))
        assert events(run["path"], "rank-1", "start")[0]["host"] == 1
        assert events(run["path"], "host-1", "sample")[-1]["rank_memory_bytes"][0] > 10**8
    assert (
        compare(over_a_slow_link["results"], "--baseline", "ddp")["horovod"]["parity"]
        == "identical"
    )


def test_only_torchrun_itself_listens_beyond_the_interface(over_a_slow_link):
    places = [line.split()[3] for line in over_a_slow_link["listening"].splitlines()]
    assert len(places) > 1
    assert {place.rpartition(":")[2] for place in places if "10.77.0.1" not in place} == {"29500"}


def test_a_slow_link_is_reported_as_communication(over_a_slow_link, tmp_path):
    for run in show(over_a_slow_link["results"]):
        on_the_wire = 8 * run["reduced_bytes_per_step"] / 100e6
        assert run["communication_seconds_per_step"] > 0.8 * on_the_wire
    invoke("report", over_a_slow_link["results"], "--out", tmp_path)
    for label in ("ddp", "horovod"):
        assert (
            f"{label} loses most of its time to communication"
            in (tmp_path / "report.md").read_text()
        )


def test_a_host_that_never_arrives_or_is_lost_ends_the_other(hosts, tmp_path):
    meeting = ["--nnodes", 2, "--node-rank", 0, "--master-addr", machines.ADDRESSES[0]]
    arguments = ["run", *JOB, "--stack", "ddp"]
    done = bench(
        *arguments, *meeting, "--join-timeout", "8s", program=[*hosts[0].enter, BENCH], code=1
    )
    assert "No word from the other hosts within 8.0 s" in done.stderr
    assert no_process_but(hosts)

    with on_both(hosts, tmp_path, *arguments) as (first, second):
        wait_for(lambda: list(tmp_path.glob("host0/results/*/probes/*/events/rank-1.jsonl")), 300)
        second.kill()
        assert first.wait(90) == 1
    (run,) = show(tmp_path / "host0/results")
    assert (run["status"], run["failure"]) == ("failed", "host_lost")
    assert no_process_but(hosts)


def test_one_hosts_refusal_is_told_on_both(hosts, tmp_path):
    empty = {name: str(tmp_path / name) for name in ("BENCH_CACHE", "HF_HOME", "HF_HUB_CACHE")}
    arguments = ["run", *JOB, "--stack", "ddp", "--offline"]
    with on_both(hosts, tmp_path, *arguments, second_env=empty) as both:
        assert codes(both, tmp_path) == [2, 2]
    assert re.search(
        r"Error: On host 1 .*: --offline, but the cache", (tmp_path / "log0").read_text()
    )


@pytest.fixture(scope="module")
def slurm(hosts, plugins, tmp_path_factory):
    with machines.slurm(hosts, tmp_path_factory.mktemp("slurm")) as env:
        yield env | {"PYTHONPATH": f"{plugins['PYTHONPATH']}:{FORKING}"}


def assert_alike_but_for_the_victim(results, alone, host_count):
    runs = by_label(results)
    assert (runs["victim"]["status"], runs["victim"]["failure"]) == ("failed", "killed")
    for run in (runs["ddp"], runs["horovod"]):
        assert (run["status"], run["host_count"]) == ("completed", host_count)
        assert losses(run) == losses(alone)


def test_inside_an_allocation_of_two_nodes(hosts, slurm, alone, tmp_path):
    before = [host.processes() for host in hosts]
    slurm = slurm | {"SLURM_CPU_BIND": "mask_cpu:0x1"}  # as a shell under `srun --pty` has it
    salloc = [
        *hosts[0].enter,
        "salloc",
        "--nodes=2",
        "--ntasks-per-node=2",
        "--gpus-per-task=1",
        BENCH,
    ]
    arguments = [
        "run",
        "--nnodes=2",
        *JOB,
        *BOTH,
        "--stack",
        f"{SLOW},checkpoint_every=3",
        "--out",
        tmp_path,
    ]
    with running(*arguments, log=tmp_path / "log", env=slurm, program=salloc) as process:
        rank = rank_after_checkpoint(tmp_path, "3-victim-r1", 1)
        assert rank.pid in hosts[1].processes()
        assert rank.environ()["SLURM_STEP_ID"] == "0"
        assert rank.environ()["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert len(rank.parent().cpu_affinity()) == 2
        rank.kill()
        assert codes([process], tmp_path) == [1]
    assert_alike_but_for_the_victim(tmp_path, alone, host_count=2)
    # The stand-in GPUs are none that torch can use.
    assert "allocated 2 GPUs on this node, but bench can use 0" in (tmp_path / "log").read_text()
    assert no_process_but(hosts, before)


@pytest.mark.thorough
def test_lightning_starts_its_own_ranks_in_a_batch_job(hosts, slurm, tmp_path):
    script = f"{sys.executable} {ROOT}/examples/scripts/with_lightning.py"
    words = ["run", "--script", script, "--set=max_steps=6", "--repeat=1", "--mode=sequential"]
    words += ["--launcher=slurm", "--sbatch-arg=--exclusive", "--sbatch-arg=--wait"]
    bench(*words, "--out", tmp_path, program=[*hosts[0].enter, BENCH], env=slurm)
    (run,) = show(tmp_path)
    assert (run["status"], run["workers"], run["global_batch"]) == ("completed", 2, 32)


@pytest.mark.thorough
def test_submitted_to_one_node_then_cancelled_and_resumed(hosts, slurm, alone, tmp_path):
    before = [host.processes() for host in hosts]
    submit = ["--launcher", "slurm", "--sbatch-arg=--partition=main", "--sbatch-arg=--time=20"]
    submit += ["--sbatch-arg=--comment=two words", "--sbatch-arg=--exclusive"]
    where = {"program": [*hosts[0].enter, BENCH], "env": slurm}

    def call(command):
        return hosts[0].call(command, env=os.environ | slurm)

    arms = stacks(f"{SLOW},checkpoint_every=3", "ddp", "horovod", SLOW.replace("victim", "evicted"))
    done = bench("run", *JOB, *arms, "--mode", "sequential", "--out", tmp_path, *submit, **where)
    job = re.search(r"Submitted batch job (\d+)", done.stdout)[1]
    rank_after_checkpoint(tmp_path, "1-victim-r1", 1).kill()
    files = lambda: tmp_path.glob("*/4-evicted-r1/events/rank-0.jsonl")  # noqa: E731
    wait_for(lambda: any('"step"' in file.read_text() for file in files()), 400)
    call(f"scancel {job}")  # SIGTERM to every process, as on pre-emption
    wait_for(lambda: not call("squeue --noheader"), 90)
    print((tmp_path / f"slurm-{job}.log").read_text())
    assert_alike_but_for_the_victim(tmp_path, alone, host_count=1)
    evicted = by_label(tmp_path)["evicted"]
    assert evicted["status"] == "interrupted"
    assert checkpoints.steps(next(files()).parent.parent) == [evicted["steps"]]
    assert no_process_but(hosts, before)

    bench("resume", tmp_path, *submit, "--sbatch-arg=--wait", **where)
    for run in show(tmp_path):
        assert (run["status"], losses(run)) == ("completed", losses(alone))
