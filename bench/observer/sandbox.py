"""Keeps the files that a script writes during its probe away from its real output.

A probe trains on other weights and rows, so its checkpoints must never be taken for real ones.
Files are written to an overlay folder, in which the script can read, rename and delete them.
Folders are really made, since libraries written in C may need them, and the launcher removes them.
"""

from __future__ import annotations

import builtins
import io
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from bench.observer.patching import AfterImport, Original, around

_NOT_OUTPUT = re.compile(
    r"^/(proc|sys|dev(?!/shm/.+/))/|/pymp-|/\.triton/|/torch(inductor|_extensions)"
)


class Sandbox:
    def __init__(self, scratch: Path, ours: tuple[str, ...], after_import: AfterImport) -> None:
        self.active = False
        self._root, self._made = scratch / "overlay", scratch / "made-folders"
        self._ours = (str(scratch), *ours)
        for owner, names, wrapper in (
            (builtins, ["open"], self._open),
            (io, ["open"], self._open),
            (os, ["open"], self._open_descriptor),
            (os, ["stat", "lstat", "chmod", "utime", "listxattr"], self._read),
            (os, ["rename", "replace"], self._rename),
            (os, ["symlink", "link"], self._write_second),
            (os, ["remove", "unlink", "rmdir"], self._remove),
            (shutil, ["rmtree"], self._remove),
            (os, ["mkdir"], self._mkdir),
            (torch, ["save"], self._write_second),
        ):
            for name in names:
                around(owner, name, wrapper)
        after_import("safetensors.torch", self._watch_safetensors)

    def _watch_safetensors(self, module: Any) -> None:
        around(module, "save_file", self._write_second)

    def _overlaid(self, path: Any) -> Path | None:
        """Returns the place in the overlay, or None for a descriptor or a path that is let by."""
        if not self.active or not isinstance(path, str | os.PathLike):
            return None
        whole = os.path.abspath(path)  # noqa: PTH100 - `..` must not lead out of the overlay
        if whole.startswith(self._ours) or _NOT_OUTPUT.search(whole):
            return None
        return self._root / whole.lstrip("/")

    def _for_writing(self, path: Any) -> Any:
        if not (overlaid := self._overlaid(path)):
            return path
        overlaid.parent.mkdir(parents=True, exist_ok=True)
        return str(overlaid)

    def _for_reading(self, path: Any) -> Any:
        overlaid = self._overlaid(path)
        return str(overlaid) if overlaid and overlaid.is_file() else path

    def _open(
        self, original: Original, file: Any, mode: str = "r", *more: Any, **named: Any
    ) -> Any:
        writes = set(mode) & set("wax+") and not named.get("opener")
        place = self._for_writing(file) if writes else self._for_reading(file)
        if place != file and set(mode) >= set("r+") and not Path(place).exists():
            self.active = False
            try:
                shutil.copy(file, place)
            finally:
                self.active = True
        return original(place, mode, *more, **named)

    def _open_descriptor(
        self, original: Original, path: Any, flags: int, *more: Any, **named: Any
    ) -> Any:
        writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_DIRECTORY
        if named.get("dir_fd") is None:
            path = self._for_writing(path) if writes else self._for_reading(path)
        return original(path, flags, *more, **named)

    def _read(self, original: Original, path: Any, *more: Any, **named: Any) -> Any:
        return original(self._for_reading(path), *more, **named)

    def _write_second(self, original: Original, *arguments: Any, **named: Any) -> Any:
        """For functions whose second argument is the file that they make."""
        named |= {key: self._for_writing(named[key]) for key in {"f", "filename"} & named.keys()}
        return original(
            *arguments[:1], *map(self._for_writing, arguments[1:2]), *arguments[2:], **named
        )

    def _rename(self, original: Original, source: Any, target: Any, **named: Any) -> None:
        overlaid = self._overlaid(source)
        if not overlaid or overlaid.exists():
            original(overlaid or source, self._for_writing(target), **named)

    def _remove(self, original: Original, path: Any, *more: Any, **named: Any) -> None:
        overlaid = None if named.get("dir_fd") is not None else self._overlaid(path)
        if not overlaid or overlaid.exists():
            original(overlaid or path, *more, **named)

    def _mkdir(self, original: Original, path: Any, *more: Any, **named: Any) -> None:
        original(path, *more, **named)
        if self._overlaid(path):
            with self._made.open("a") as file:
                print(Path(path).absolute(), file=file)
