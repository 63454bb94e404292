"""Kills a process group once bench is gone, which catches the children of ranks and compilers."""

import contextlib
import os
import signal
import sys


def main() -> None:
    """Read `+GROUP` and `-GROUP` lines until bench's end of the pipe closes, however it ends."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
