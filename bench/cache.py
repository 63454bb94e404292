"""Manages the cache. It holds no absolute path, so it can be moved, and no half-written entry."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from bench.errors import explain_os_errors


def cache_dir() -> Path:
    chosen = os.environ.get("BENCH_CACHE") or platformdirs.user_cache_dir("bench")
    return Path(chosen).expanduser().absolute()


def ensure(entry: Path, make: Callable[[Path], object]) -> Path:
    """Return `entry`, a file or folder. If it is missing, first call `make` to write it."""
    if entry.exists():
        return entry
    partial = entry.with_name(entry.name + ".partial")
    fix = "Set BENCH_CACHE to a writable folder with free space."
    with explain_os_errors(f"Cannot write {entry}", fix):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(entry.name + ".lock")):
            if not entry.exists():
                _remove(partial)
                try:
                    make(partial)
                    partial.rename(entry)
                finally:
                    _remove(partial)
    return entry


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
