"""Temporary folders that are deleted even if bench is killed."""

import os
import secrets
import tempfile
from pathlib import Path

from bench.errors import BenchError, is_disk_full
from bench.launch import process
from bench.worker.reaper import delete

_FULL_BYTES = 2**20
_FULL_FILES = 16


class ScratchFolder:
    def __init__(self, prefix: str = "bench-", parent: Path | None = None) -> None:
        # The reaper learns the name before the folder exists, so that no kill can fall between
        # the two. tempfile gives a name only to a folder that it has already made.
        self.path = Path(parent or tempfile.gettempdir(), prefix + secrets.token_urlsafe(6))
        self._kept = False
        process.delete_with_bench(self.path)
        try:
            self.path.mkdir(0o700)
        except OSError as error:
            self.keep()  # whatever has that name is not ours
            if is_disk_full(error):
                raise BenchError(no_room_in(self.path.parent)) from None
            raise

    def keep(self) -> None:
        """Leaves the folder in place, such as when an error names a log in it."""
        self._kept = True
        process.delete_with_bench(self.path, False)

    def cleanup(self) -> None:
        if not self._kept:
            delete(self.path)
            process.delete_with_bench(self.path, False)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.cleanup()


def is_full(folder: Path) -> bool:
    found = os.statvfs(folder)
    has_no_inodes = found.f_files > 0 and found.f_favail < _FULL_FILES
    return found.f_bavail * found.f_frsize < _FULL_BYTES or has_no_inodes


def require_room(folder: Path) -> None:
    if is_full(folder):
        raise BenchError(no_room_in(folder))


def no_room_in(folder: Path) -> str:
    temporary = Path(tempfile.gettempdir())
    if folder.resolve().is_relative_to(temporary.resolve()):
        return (
            f"The temporary folder {temporary} is full. bench keeps its own files there, and what "
            "a script writes. Free some room, or set TMPDIR to a folder that has more."
        )
    return f"The disk of {folder} is full. Free some room, or give another --out."
