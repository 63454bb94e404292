"""The layer that takes all that one launch writes, renames and deletes, in place of real files."""

import contextlib
import os
import shutil
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.launch import caches
from bench.launch.scratch import ScratchFolder
from bench.sandbox.order import BUSY_FILE, HIDDEN_FILE, SHARED_MEMORY, Confinement, Method, uppers

_PREFIX = ".bench-layer-"


@dataclass(frozen=True)
class Change:
    path: Path
    """The real path, at which the command believes it has made the change."""
    place: Path | None
    """The file in the layer, or None if the command has deleted the real one."""
    is_cache: bool = False


class Layer:
    def __init__(self, parent: Path) -> None:
        self._on_disk = ScratchFolder(_PREFIX, parent)
        self._in_memory: ScratchFolder | None = None
        self.path = self._on_disk.path

    def confinement(
        self, method: Method, through: Mapping[Path, Path], used: Sequence[Path]
    ) -> Confinement:
        if os.access(SHARED_MEMORY, os.W_OK):
            self._in_memory = ScratchFolder(_PREFIX, Path(SHARED_MEMORY))
        return Confinement(
            method,
            str(self.path),
            str((self._in_memory or self._on_disk).path),
            {str(inside): str(real) for inside, real in through.items()},
            list(map(str, used)),
        )

    def copy(self) -> "Layer":
        """Returns a layer that later writes to this one do not reach."""
        (copy := Layer(self.path.parent)).start_from(self, is_in_use=True)
        return copy

    def start_from(self, other: "Layer", is_in_use: bool = False) -> None:
        """Takes over what another layer holds. Files are linked, since they may be huge, unless
        that layer `is_in_use`."""

        def link(source: str, target: str) -> None:
            if is_in_use and Path(source).is_file():
                with contextlib.suppress(FileNotFoundError):  # a helper has just removed it
                    shutil.copy2(source, target)
            elif not os.path.lexists(target):
                os.link(source, target)

        if (upper := other.path / "upper").exists():
            shutil.copytree(
                upper, self.path / "upper", symlinks=True, copy_function=link, dirs_exist_ok=True
            )
        if (hidden := other.path / HIDDEN_FILE).exists():
            shutil.copy(hidden, self.path)

    def tracing_seconds(self) -> float:
        """The time that the tracer has worked so far while the command waited for it."""
        file = self.path / BUSY_FILE
        return float(struct.unpack("d", file.read_bytes())[0]) if file.exists() else 0.0

    def changes(self) -> Iterator[Change]:
        """Lists the changes on disk. Those in shared memory are the libraries' own business."""
        if (hidden := self.path / HIDDEN_FILE).exists():
            for entry in hidden.read_bytes().split(b"\0")[:-1]:
                yield Change(Path(os.fsdecode(entry)), None)
        for top, upper in uppers(str(self.path)).items():
            cache_folders: set[Path] = set()
            for name, folders, files in os.walk(upper):
                folder = Path(name)
                in_cache = folder.parent in cache_folders
                if in_cache or caches.is_cache_folder(folder, files):
                    cache_folders.add(folder)
                links = [each for each in folders if (folder / each).is_symlink()]
                for place in (folder / each for each in (*files, *links)):
                    path = top / place.relative_to(upper)
                    if stat.S_ISCHR(place.lstat().st_mode):  # overlayfs's mark for a deleted file
                        yield Change(path, None)
                    else:
                        is_cache = folder in cache_folders or caches.is_cache_file(place.name)
                        yield Change(path, place, is_cache)

    def hand_over(self, place: Path, other: "Layer") -> None:
        """Moves one of this layer's files to the same path in another."""
        target = other.path / place.relative_to(self.path)
        with contextlib.suppress(OSError):  # it is only a cache
            target.parent.mkdir(parents=True, exist_ok=True)
            place.replace(target)

    def discard(self) -> None:
        for folder in filter(None, (self._on_disk, self._in_memory)):
            folder.cleanup()
