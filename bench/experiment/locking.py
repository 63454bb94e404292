"""One process at a time works on an experiment."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bench.errors import BenchError, ExperimentError, is_disk_full


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise BenchError(f"{folder} is still running. Wait for it, or interrupt it.") from None
    except OSError as error:
        raise BenchError(f"Cannot lock {folder}: {error.strerror}. Use a writable one.") from None
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise ExperimentError(
            f"The disk is full ({error.strerror}). Free some room, then: "
            f"bench resume {shlex.quote(str(folder))}"
        ) from None
    finally:
        lock.release()
