"""Manages the cache. It holds no absolute path, so it can be moved, and no half-written entry."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from bench.errors import BenchError, explain_os_errors
from bench.textfile import expanded

_SIZES = ".sizes.json"
_SHARE = "Have its owner run `chmod -R a+rX` on the cache, or set BENCH_CACHE to your own."


def cache_dir() -> Path:
    chosen = os.environ.get("BENCH_CACHE") or platformdirs.user_cache_dir("bench")
    return expanded(chosen).absolute()


def ensure(entry: Path, make: Callable[[Path], object]) -> Path:
    """Return `entry`, a file or folder. If it is missing, first call `make` to write it."""
    with explain_os_errors(f"Cannot read {entry}", _SHARE):
        if entry.exists():
            _verify(entry)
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
                    _seal(partial)
                    partial.rename(entry)
                finally:
                    _remove(partial)
    return entry


def _seal(entry: Path) -> None:
    """Makes the entry as accessible as its folder, and lists the sizes of its files."""
    if entry.is_dir():
        sizes = {file.name: file.stat().st_size for file in entry.iterdir() if file.is_file()}
        (entry / _SIZES).write_text(json.dumps(sizes))
    mode = entry.parent.stat().st_mode
    for path in (entry, *entry.rglob("*")):  # safetensors lets only the owner read its files
        with suppress(OSError):  # some file systems have no modes
            executable = path.stat().st_mode & 0o100
            path.chmod(path.stat().st_mode | mode & (0o555 if executable else 0o444))


def _verify(entry: Path) -> None:
    if not entry.is_dir():
        return
    again = f"Delete {entry} and run `bench fetch`."
    try:
        sizes = json.loads((entry / _SIZES).read_text()) if (entry / _SIZES).exists() else {}
    except ValueError:
        raise BenchError(f"{entry / _SIZES} is damaged. {again}") from None
    for name, size in sizes.items():
        if (found := file.stat().st_size if (file := entry / name).exists() else 0) != size:
            raise BenchError(f"{file} has {found:,} bytes, not {size:,}. {again}")
    for file in (file for file in entry.iterdir() if not os.access(file, os.R_OK)):
        if file.suffix == ".safetensors" or file.name in sizes:
            raise BenchError(f"Cannot read {file}: Permission denied. {_SHARE}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
