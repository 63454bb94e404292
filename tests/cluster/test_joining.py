"""How hosts find each other and prove that they belong, and what bench asks of Slurm."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from bench.cluster import secret, slurm
from bench.cluster.connection import Connection
from bench.cluster.launchers import ClusterOptions
from bench.cluster.messages import Challenge, Exit, Hello, Welcome
from bench.cluster.node import Node
from bench.collect import limits, machine
from bench.errors import BenchError
from tests.commands import wait_for


@pytest.fixture
def first(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return Node(0, 2, "127.0.0.1", free.getsockname()[1], None, 30, tmp_path / "results")


def dial(node):
    with suppress(OSError):
        return socket.create_connection((node.address, node.port))


@pytest.mark.parametrize("shared", ["variable", "folder"])
def test_a_client_without_the_secret_is_turned_away_and_the_hosts_still_meet(
    first, shared, monkeypatch
):
    if shared == "variable":
        monkeypatch.setenv(secret.VARIABLE, "correct horse")
    second, said = replace(first, rank=1), []
    with ThreadPoolExecutor() as pool, second.offering_a_secret():
        accepted = pool.submit(first.accept_agents, said.append)
        with wait_for(lambda: dial(first)), dial(first) as flood, dial(first) as stranger:
            with pytest.raises(OSError):
                flood.sendall(b"x" * 2**26)
            line = Connection(stranger, "host 0")
            challenge = line.next(20)
            assert isinstance(challenge, Challenge)
            line.send(Hello(1, 2, "stranger", "c", secret.proof("guess", "agent", challenge.text)))
            assert isinstance(line.next(20), Exit)
            second.connect().socket.close()
        (agent,) = accepted.result(30)
        agent.socket.close()
    assert "stranger" not in agent.name and secret.UNSHARED not in said
    assert any("'stranger' tried to join" in line and "secret" in line for line in said)
    assert not first.folder.exists()


def test_hosts_that_share_no_secret_both_refuse(first, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.cluster.node._REFUSING_SECONDS", 0.2)
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(first.accept_agents, print)
        with pytest.raises(BenchError, match="set BENCH_CLUSTER_SECRET to it on every host"):
            replace(first, rank=1, folder=tmp_path / "own").connect()
        assert str(accepted.exception(20)) == secret.UNSHARED


def test_a_host_does_not_serve_a_coordinator_that_proves_nothing(first):
    with ThreadPoolExecutor() as pool, first.listener() as listener:
        joined = pool.submit(replace(first, rank=1).connect)
        with listener.accept()[0] as caller:
            line = Connection(caller, "host 1")
            line.send(Challenge("c"))
            line.send(Welcome(secret.proof("", "coordinator", line.next(20).challenge)))
            assert str(joined.exception(20)) == secret.DIFFERENT


def test_an_address_that_is_not_this_hosts_own_is_listened_for_everywhere(first):
    with replace(first, address="192.0.2.1").listener() as listener:
        assert listener.getsockname() == ("0.0.0.0", first.port)


def node_under(monkeypatch, tmp_path, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    found = ClusterOptions([]).node(tmp_path)
    return found.rank, found.nodes, found.address


def test_pods_and_slurm_containers_are_hosts_of_one_experiment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # a container has neither srun nor scontrol
    with pytest.raises(BenchError, match="MASTER_ADDR"):
        node_under(monkeypatch, tmp_path, RANK=1, WORLD_SIZE=2)
    assert node_under(monkeypatch, tmp_path, MASTER_ADDR="job-master-0") == (1, 2, "job-master-0")
    with pytest.raises(BenchError, match="GLOO_SOCKET_IFNAME=lo"):
        node_under(monkeypatch, tmp_path, GLOO_SOCKET_IFNAME="lo")
    for name in "RANK", "WORLD_SIZE", "MASTER_ADDR", "GLOO_SOCKET_IFNAME":
        monkeypatch.delenv(name)
    with pytest.raises(BenchError, match="has 3 nodes, but there is no srun"):
        node_under(monkeypatch, tmp_path, SLURM_JOB_ID=7, SLURM_JOB_NUM_NODES=3)
    step = {"ID": 0, "NUM_NODES": 3, "NUM_TASKS": 3, "NODELIST": "gpu[07-08,12]"}
    step = {f"SLURM_STEP_{name}": value for name, value in step.items()}
    assert node_under(monkeypatch, tmp_path, **step, SLURM_NODEID=2) == (2, 3, "gpu07")


def test_the_batch_script_keeps_text_as_text(tmp_path):
    text = slurm.script(["bench"], "name", tmp_path, ["--comment=two words", "-p gpu"])
    assert "#SBATCH --comment='two words'\n#SBATCH -p gpu\n" in text
    assert subprocess.run(["sh", "-n"], input=text, text=True).returncode == 0
    with pytest.raises(BenchError, match="line break"):
        slurm.script(["bench"], "name", tmp_path / "a\ntouch b", [])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "100000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": "1024",
            },
        ),
        (
            "2:cpu,cpuacct:/pod\n1:memory:/pod",
            {
                "cpu,cpuacct/pod/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/pod/cpu.cfs_period_us": "50000",
                "memory/memory.limit_in_bytes": "1024",
            },
        ),
    ],
)
def test_a_quota_above_this_process_limits_its_cores_and_memory(
    monkeypatch, tmp_path, membership, files
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    host = machine.describe_host([])
    assert (len(machine.physical_cores()), host.usable_cores, host.usable_memory_bytes) == (
        1,
        1,
        1024,
    )
    assert host.cores == len(os.sched_getaffinity(0))  # it names the machine in stored results


def test_slurms_memory_limit_counts_without_a_cgroup(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert machine.available_memory_bytes() == 200 * 2**20
