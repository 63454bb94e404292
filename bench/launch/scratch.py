"""Temporary folders that are deleted even if bench is killed."""

import secrets
import shutil
import tempfile
from pathlib import Path

from bench.launch import process


class ScratchFolder:
    def __init__(self, prefix: str = "bench-") -> None:
        # The reaper learns the name before the folder exists, so that no kill can fall between
        # the two. tempfile gives a name only to a folder that it has already made.
        self.path = Path(tempfile.gettempdir(), prefix + secrets.token_urlsafe(6))
        self._kept = False
        process.delete_with_bench(self.path)
        try:
            self.path.mkdir(0o700)
        except OSError:
            self.keep()  # whatever has that name is not ours
            raise

    def keep(self) -> None:
        """Leaves the folder in place, such as when an error names a log in it."""
        self._kept = True
        process.delete_with_bench(self.path, False)

    def cleanup(self) -> None:
        if not self._kept:
            shutil.rmtree(self.path, ignore_errors=True)
            process.delete_with_bench(self.path, False)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.cleanup()
