"""The movable cache: nothing in it holds an absolute path, and no entry is ever half written."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from bench.errors import BenchError


def cache_dir() -> Path:
    chosen = os.environ.get("BENCH_CACHE") or platformdirs.user_cache_dir("bench")
    return Path(chosen).expanduser().absolute()


def ensure(entry: Path, make: Callable[[Path], object]) -> Path:
    """Return `entry`, a file or folder, first having `make` write it if it is not there yet."""
    if entry.exists():
        return entry
    partial = entry.with_name(entry.name + ".partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(entry.name + ".lock")):
            if not entry.exists():
                _remove(partial)
                try:
                    make(partial)
                    partial.rename(entry)
                finally:
                    _remove(partial)
    except OSError as error:
        raise BenchError(
            f"Cannot write {entry}: {error.strerror or error}. "
            "Set BENCH_CACHE to a writable folder with free space."
        ) from error
    return entry


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
