"""A user's folders for a test, and a record of every byte in them."""

import os
import sys
from pathlib import Path

from tests.sandbox import vandal

VANDAL = [sys.executable, vandal.__file__]


class Home:
    def __init__(self, root):
        self.root = root
        self.project, self.elsewhere = root / "home/project", root / "home/else where"
        for folder in (self.project, self.elsewhere, root / "tmp"):
            folder.mkdir(parents=True)
        self.env = {"HOME": str(root / "home"), "TMPDIR": str(root / "tmp")}

    def snapshot(self):
        """Results and caches are left out."""
        names = ["project/results", ".cache", ".config", ".triton", ".nv"]
        ours = [self.root / "home" / name for name in names]
        found = {}
        for path in (self.root / "home").rglob("*"):
            if not any(map(path.is_relative_to, ours)):
                found[str(path)] = _described(path)
        return found


def _described(path):
    status = path.lstat()
    if path.is_symlink():
        return os.fspath(path.readlink())
    if path.is_dir():
        return status.st_mode
    return status.st_mode, status.st_mtime_ns, Path(path).read_bytes()
