"""Kills what a launch has left once bench is gone, such as the children of ranks and compilers."""

import contextlib
import os
import signal
import sys
from pathlib import Path


def marked(mark: str) -> list[int]:
    """Finds the processes with this NAME=VALUE in their environment, whoever their parent is."""
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if os.fsencode(mark) in file.read_bytes().split(b"\0"):
                found.append(int(file.parent.name))
    return found


def main() -> None:
    """Reads lines until bench's end of the pipe closes, however bench ends.

    `+GROUP` adds a process group and `+NAME=VALUE` a mark. A line with `-` takes one back.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    targets: set[str] = set()
    for line in sys.stdin:
        (targets.add if line[0] == "+" else targets.discard)(line[1:].strip())
    for target in sorted(targets):  # the groups come first, so that no launcher starts a new rank
        for pid in marked(target) if "=" in target else [-int(target)]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
