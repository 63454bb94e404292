"""Two hosts as network namespaces on a veth pair, and a real Slurm on them. Needs root."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

from tests.commands import wait_for

ADDRESSES = ("10.77.0.1", "10.77.0.2")
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={hostname}({addresses[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=60
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=first NodeAddr={addresses[0]} NodeHostname=first CPUs=2 Gres=gpu:2
NodeName=second NodeAddr={addresses[1]} NodeHostname=second CPUs=2 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def require(*programs):
    if os.geteuid():
        pytest.skip("network namespaces and Slurm need root")
    if absent := [program for program in programs if not shutil.which(program)]:
        refuse = pytest.fail if os.environ.get("BENCH_TEST_REQUIRE_DATA") else pytest.skip
        refuse(f"{', '.join(absent)} is not installed; `make system-packages` installs it")


@dataclass
class Host:
    pid: int

    @property
    def enter(self):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def call(self, command, **more):
        done = subprocess.run(
            [*self.enter, *command.split()], capture_output=True, text=True, **more
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def processes(self):
        """All that live on this host, but for the one that holds its namespace."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), set()  # noqa: PTH115
        for pid in psutil.pids():
            with suppress(OSError):  # also a zombie's, which has left it
                found |= {pid} if os.readlink(f"/proc/{pid}/ns/net") == own else set()  # noqa: PTH115
        return found - {self.pid}


@contextmanager
def daemon(command, **more):
    with subprocess.Popen(command, **more) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def two_hosts():
    """Each also has an interface that leads nowhere, and which a careless stack would take."""
    require("unshare", "nsenter", "ip", "tc")
    with ExitStack() as stack:
        hosts = []
        for _ in ADDRESSES:
            command = ["unshare", "--net", "sh", "-c", "echo made && exec cat"]
            holder = stack.enter_context(
                daemon(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            if not holder.stdout.readline():
                pytest.skip("this root cannot make a network namespace")
            hosts.append(Host(holder.pid))
        for number, host in enumerate(hosts):
            host.call("ip link add dead0 type veth peer name dead1")
            host.call(f"ip address add 10.78.{number}.1/24 dev dead0")
        hosts[0].call(f"ip link add wire type veth peer name wire netns {hosts[1].pid}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.call(f"ip address add {address}/24 dev wire")
            for interface in ("lo", "dead0", "dead1", "wire"):
                host.call(f"ip link set {interface} up")
        yield hosts


@contextmanager
def slurm(hosts, folder):
    """Gives the environment in which Slurm's commands find it."""
    require("munged", "slurmctld", "slurmd", "srun")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    (folder / "state").mkdir()
    facts = {
        "folder": folder,
        "addresses": ADDRESSES,
        "hostname": os.uname().nodename.split(".")[0],
    }
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**facts))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    munged = ["munged", "--foreground", "--force", f"--key-file={folder}/key"]
    munged += [f"--socket={folder}/munge.socket", f"--pid-file={folder}/munge.pid"]
    munged += [f"--seed-file={folder}/seed"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(host, *command):
            more = {"env": os.environ | env, "stdout": log, "stderr": log}
            stack.enter_context(daemon([*host.enter, *command], **more))

        start(hosts[0], *munged)
        wait_for((folder / "munge.socket").exists, 30)
        start(hosts[0], "slurmctld", "-D")
        for host, name in zip(hosts, ("first", "second"), strict=True):
            start(host, "slurmd", "-D", "-N", name)
        states = "sinfo --noheader --Node --format=%t"
        wait_for(lambda: hosts[0].call(states, env=os.environ | env).split() == ["idle"] * 2, 60)
        try:
            yield env
        finally:
            hosts[0].call("scancel --signal=KILL --full --user=root", env=os.environ | env)
