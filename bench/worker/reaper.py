"""Kills what a launch has left once bench is gone, such as the children of ranks and compilers."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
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

    `+GROUP` adds a process group, `+NAME=VALUE` a mark, and `+"PATH"`, in JSON, a path to delete.
    A line with `-` takes one back.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    targets: set[str] = set()
    for line in sys.stdin:
        (targets.add if line[0] == "+" else targets.discard)(line[1:].strip())
    paths = {target for target in targets if target.startswith('"')}
    for target in sorted(targets - paths):  # groups first, so that no launcher starts a new rank
        for pid in marked(target) if "=" in target else [-int(target)]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
    time.sleep(0.2 * bool(paths))  # for the killed to stop writing
    for path in (Path(json.loads(each)) for each in paths):
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main()
