"""Kills what a launch has left once bench is gone, such as the children of ranks and compilers."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path


def delete(path: Path) -> None:
    """Deletes a file or a folder, even if folders in it have been made read-only or unreadable."""
    with contextlib.suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
    for folder, names, _ in os.walk(path):
        for inner in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


def main() -> None:
    """Reads lines until bench's end of the pipe closes, however bench ends.

    `+GROUP` adds a process group, and `+"PATH"`, in JSON, a path to delete. A line with `-` takes
    one back.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    targets: set[str] = set()
    for line in sys.stdin:
        (targets.add if line[0] == "+" else targets.discard)(line[1:].strip())
    paths = {target for target in targets if target.startswith('"')}
    for group in targets - paths:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(int(group), signal.SIGKILL)
    time.sleep(0.2 * bool(paths))  # for the killed to stop writing
    for path in paths:
        delete(Path(json.loads(path)))


if __name__ == "__main__":
    main()
