"""Verifies that an interpreter's Horovod works, with a real all-reduce between two ranks."""

import contextlib
import json
import time

from bench.errors import BenchError
from bench.install.steps import scratch_folder
from bench.launch import process

RANKS = 2


class VerificationError(BenchError):
    """Horovod does not work. The message is the last output of the rank that failed."""


def verify(python: str, timeout_seconds: int = 180) -> dict[str, str]:
    """Return `describe_horovod()` from a rank that got the right sum, or raise an error."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        ranks = []
        for rank in range(RANKS):
            arguments = [str(folder / f"{rank}.json"), rank, RANKS, str(folder), timeout_seconds]
            call = process.Call(python, "bench.install.in_target:all_reduce", arguments)
            with (folder / f"{rank}.log").open("wb") as log:
                ranks.append(process.start(call.command(), log))
            stack.callback(process.kill, ranks[-1])

        deadline = time.monotonic() + timeout_seconds
        while (codes := [child.poll() for child in ranks]) != [0] * RANKS:
            for rank, code in enumerate(codes):
                if code:
                    output = process.last_lines(folder / f"{rank}.log")
                    raise VerificationError(output or f"Rank {rank} ended with code {code}.")
            if time.monotonic() > deadline:
                raise VerificationError(f"The ranks did not finish in {timeout_seconds} s.")
            time.sleep(0.05)
        if not all((folder / f"{rank}.json").exists() for rank in range(RANKS)):
            raise VerificationError("A rank ended before its all-reduce.")
        description: dict[str, str] = json.loads((folder / "0.json").read_text())
        return description
