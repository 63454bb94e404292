"""Start this host's bench under torchrun, or find that it has been."""

import gc
import os
import runpy
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from bench import handover
from bench.cluster.node import Node
from bench.drafts import write_whole
from bench.errors import BenchError, ExperimentError
from bench.launch import interrupts, process
from bench.launch.scratch import ScratchFolder

DEFAULT_PORT = 29500


def node(interface: str | None, join_seconds: float) -> Node | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    if env["LOCAL_WORLD_SIZE"] != "1":
        raise BenchError("Give torchrun --nproc-per-node 1: each host's bench starts its ranks.")
    rank, nodes, port = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    found = Node(rank, nodes, env["MASTER_ADDR"], port + 1, interface, join_seconds)
    for name in [name for name in env if name.startswith("TORCHELASTIC_")]:
        del env[name]  # the ranks are not torchrun's
    return found


def pod(port: int | None, interface: str | None, join_seconds: float) -> Node | None:
    """Finds this host's place in the variables that a Kubernetes operator sets for torchrun."""
    env = os.environ
    nodes = env.get("PET_NNODES") or env.get("WORLD_SIZE", "")
    rank = env.get("PET_NODE_RANK") or env.get("NODE_RANK") or env.get("RANK", "")
    if not (nodes.isdecimal() and rank.isdecimal() and int(nodes) > 1):
        return None
    address = env.get("PET_MASTER_ADDR") or env.get("MASTER_ADDR")
    given = env.get("PET_MASTER_PORT") or env.get("MASTER_PORT") or str(DEFAULT_PORT)
    if not address or not given.isdecimal() or env.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise BenchError(
            f"The environment makes this host {rank} of {nodes}. That needs MASTER_ADDR, a number "
            "in MASTER_PORT, and one bench on each host. To stay here, add --launcher local."
        )
    return Node(int(rank), int(nodes), address, port or int(given), interface, join_seconds)


def run(wanted: Node, words: Sequence[str]) -> int:
    """Runs a module with its arguments under torchrun, and returns its exit code."""
    # Host 0 listens only after torchrun has joined all hosts, and so it then finds their secrets.
    inner_node = replace(wanted, port=wanted.port + 1)
    offering = inner_node.offering_a_secret() if wanted.rank else nullcontext("")
    with ScratchFolder() as scratch, offering:
        note = scratch / "note"
        command = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=1"]
        command += [f"--nnodes={wanted.nodes}", f"--node-rank={wanted.rank}"]
        command += [f"--master-addr={wanted.address}", f"--master-port={wanted.port}"]
        command += [f"--rdzv-conf=timeout={int(wanted.join_seconds) + 60}", f"--log-dir={scratch}"]
        shown, variables = handover.split(words)
        inner = process.Call(sys.executable, f"{__name__}:under_torchrun", [shown, str(note)])
        child = process.start_launcher([*command, "--no-python", *inner.command()], variables)
        try:
            return _wait(child, note, wanted)
        finally:
            process.send_signal(child, signal.SIGKILL)  # or it would wait for hosts that are gone
            child.wait()


def under_torchrun(words: list[str], note: str) -> None:
    """The exit code travels in a file, since torchrun turns any but 0 into a traceback."""
    gc.enable()
    _write_note(note)
    sys.argv = words
    try:
        runpy.run_module(words[0], run_name="__main__")
    except SystemExit as ending:
        sys.stdout.flush()
        _write_note(note, int(ending.code or 0))


def _write_note(note: str, code: int | None = None) -> None:
    write_whole(Path(note), f"{os.getpid()} {'' if code is None else code}")


def _wait(child: subprocess.Popen[bytes], note: Path, wanted: Node) -> int:
    def relay(number: int, _: object) -> None:
        # The signal bypasses torchrun, which would allow the checkpoint only 30 s.
        if not note.exists():
            raise KeyboardInterrupt
        with suppress(ProcessLookupError):
            os.kill(int(note.read_text().split()[0]), number)

    for number in interrupts.heeded():
        signal.signal(number, relay)
    deadline = time.monotonic() + wanted.join_seconds
    while True:
        ended = child.poll() is not None
        if len(said := note.read_text().split() if note.exists() else []) == 2:
            return int(said[1])
        if ended and said:
            raise ExperimentError(
                "This host's bench was killed. `bench resume` goes on from there."
            )
        if ended:
            raise ExperimentError(
                "torchrun could not join the hosts. Check --master-addr and --master-port."
            )
        if not said and time.monotonic() > deadline:
            raise wanted.absence("the other hosts")
        time.sleep(0.1)
