"""Prove that an interpreter's Horovod works, by a real all-reduce between two ranks."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

from bench.errors import BenchError
from bench.launch import process

RANKS = 2


class ProofError(BenchError):
    """The message is what the failing rank printed last."""


def prove(python: str, timeout_seconds: int = 180) -> dict[str, str]:
    """Return `describe_horovod()` from a rank that got the right sum, or raise ProofError."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-horovod-")))
        ranks = []
        for rank in range(RANKS):
            arguments = [str(folder / f"{rank}.json"), rank, RANKS, str(folder), timeout_seconds]
            function = "bench.install.inside:all_reduce"
            with (folder / f"{rank}.log").open("wb") as log:
                ranks.append(
                    process.start(process.Call(python, function, arguments).command(), log)
                )
            stack.callback(process.kill, ranks[-1])

        deadline = time.monotonic() + timeout_seconds
        while (codes := [child.poll() for child in ranks]) != [0] * RANKS:
            for rank, code in enumerate(codes):
                if code:
                    output = process.last_lines(folder / f"{rank}.log")
                    raise ProofError(output or f"Rank {rank} ended with code {code}.")
            if time.monotonic() > deadline:
                raise ProofError(f"The ranks did not finish in {timeout_seconds} s.")
            time.sleep(0.05)
        if not all((folder / f"{rank}.json").exists() for rank in range(RANKS)):
            raise ProofError("A rank ended before its all-reduce.")
        description: dict[str, str] = json.loads((folder / "0.json").read_text())
        return description
