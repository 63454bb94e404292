"""The files as a traced command sees them: the real ones, under a layer that takes all changes.

Paths are the command's own, absolute and free of links, unless they are called a `place`: that
is where a file really lies, in the layer or not. Errors are those that the kernel would give.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import time

from bench.sandbox.order import HIDDEN_FILE, KERNEL_FOLDERS, SHARED_MEMORY, Confinement, is_within

_MOST_LINKS = 40
_SEGMENT = re.compile(
    rf"{SHARED_MEMORY}/(torch_\d+_[\d_]+|sem\.[^/]+|nccl-\w{{6}}|cuda\.shm\.[^/]+)"
)
"""Libraries make and delete these in every step, under names that are never a user's file."""


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _exists(place: str) -> bool:
    return os.access(place, os.F_OK, follow_symlinks=False)


def _is_folder(place: str) -> bool:
    return _exists(place) and stat.S_ISDIR(os.lstat(place).st_mode)


class View:
    def __init__(self, confinement: Confinement) -> None:
        self._uppers = confinement.upper("/"), confinement.upper(SHARED_MEMORY)
        self._through = confinement.through
        self._through_prefixes = tuple(f"{path}/" for path in (*self._through, *KERNEL_FOLDERS))
        for upper in self._uppers:
            os.makedirs(upper, exist_ok=True)
        self._journal = open(f"{confinement.layer}/{HIDDEN_FILE}", "a+b", 0)  # noqa: SIM115
        self._journal.seek(0)
        self._hidden = set(map(os.fsdecode, self._journal.read().split(b"\0")[:-1]))
        """The real files and folders that the command has deleted or moved."""
        self._folders: dict[str, tuple[str, bool]] = {}
        """What `resolve` has found for folders, until the next change of a name."""
        self.changed_at: dict[str, int] = {}
        """When the command last changed the names in each folder, in nanoseconds."""

    def path_of(self, place: str) -> str:
        for upper, top in zip(self._uppers, ("", SHARED_MEMORY), strict=True):
            if is_within(place, upper):
                return top + place.removeprefix(upper) or "/"
        return place

    def resolve(self, written: str, follows: bool, thread: int, links: int = 0) -> tuple[str, bool]:
        """Follows the links and dots of an absolute path, as the kernel would in this view.

        Also returns whether the kernel, left to itself, would come to the same file.
        """
        parent, _, name = written.rpartition("/")
        if not parent:
            folder, is_plain = "", True
        elif known := self._folders.get(parent):
            folder, is_plain = known
        else:
            folder, is_plain = self.resolve(parent, True, thread, links)
            if not stat.S_ISDIR(os.stat(self.place(folder)).st_mode):
                raise refusal(errno.ENOTDIR)
            folder = folder.rstrip("/")
            if "/proc" not in parent and "/fd" not in parent:  # these differ between processes
                self._folders[parent] = folder, is_plain
        if name in ("", "."):
            return folder or "/", is_plain
        if name == "..":
            return folder.rpartition("/")[0] or "/", is_plain
        path = f"{folder}/{name}"
        if path in ("/proc/self", "/proc/thread-self"):
            return f"/proc/{thread}", is_plain
        place = self.place(path)
        is_plain = is_plain and place == path
        if not follows or not os.path.islink(place):
            return path, is_plain
        target = os.readlink(place)
        if folder.startswith("/proc/") and not (target.startswith("/") and _exists(target)):
            return path, is_plain  # an open pipe, or a file that has been deleted
        if links == _MOST_LINKS:
            raise refusal(errno.ELOOP)
        whole = self.path_of(os.path.join(folder or "/", target))
        path, also_plain = self.resolve(whole, True, thread, links + 1)
        return path, is_plain and also_plain and self.path_of(target) == target

    def place(self, path: str) -> str:
        """Where to read. A folder that is both real and in the layer is read as the real one."""
        if real := self.let_through(path):
            return real
        upper = self._upper(path)
        if self._is_hidden(path):
            return upper
        if _exists(upper) and not (_is_folder(upper) and _exists(path)):
            return upper
        return path

    def let_through(self, path: str) -> str | None:
        """Returns the real place, if the command may change that."""
        if not f"{path}/".startswith(self._through_prefixes):
            return None
        for inside in sorted(self._through, reverse=True):
            if is_within(path, inside):
                return self._through[inside] + path.removeprefix(inside)
        is_data = is_within(path, SHARED_MEMORY) and not _SEGMENT.fullmatch(path)
        return None if is_data else path

    def to_change(self, path: str, keeps_content: bool = True) -> str:
        """Where to write to a file, which is copied or created there."""
        place = self.place(path)
        if place != path or self.let_through(path):
            return place if _exists(place) else self.to_create(path)
        if not _exists(path):
            return self.to_create(path)
        mode = os.lstat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return path  # what goes into a pipe or a device changes no file
        if os.lstat(path).st_uid != os.geteuid():
            _require_writable(path)
        return self._copy(path, keeps_content)

    def to_create(self, path: str) -> str:
        if real := self.let_through(path):
            return real
        if _exists(self.place(path)):
            raise refusal(errno.EEXIST)
        self._open_folder_of(path)
        self._folders.clear()
        return self._upper(path)

    def remove(self, path: str, as_folder: bool) -> None:
        self._require_removable(path, as_folder)
        if _exists(upper := self._upper(path)):
            (os.rmdir if as_folder else os.unlink)(upper)
        self._hide(path)

    def rename(self, source: str, target: str, replaces: bool) -> None:
        for path in (source, target):
            self._open_folder_of(path)
        is_folder = stat.S_ISDIR(os.lstat(self.place(source)).st_mode)
        is_taken = _exists(self.place(target))
        if is_taken and not replaces:
            raise refusal(errno.EEXIST)
        if source == target:
            return
        if is_within(target, source):
            raise refusal(errno.EINVAL)
        if is_within(source, target):
            raise refusal(errno.ENOTEMPTY)
        if is_taken:
            self._require_removable(target, is_folder)
        os.rename(self._copy_whole(source), self.let_through(target) or self._upper(target))
        self._hide(source)
        self._hide(target)

    def changed_names(self, folder: str) -> bool:
        """Whether the real folder's list of names may differ from the one in this view."""
        return not self.let_through(folder) and _exists(self._upper(folder))

    def shows(self, folder: str, name: str) -> bool:
        """Whether an entry of a real folder is still there."""
        return os.path.join(folder, name) not in self._hidden

    def added(self, folder: str) -> list[os.DirEntry[str]]:
        """The entries that the layer adds to those that a real folder still shows."""
        entries = os.scandir(self._upper(folder))
        paths = ((each, os.path.join(folder, each.name)) for each in entries)
        return [each for each, path in paths if path in self._hidden or not _exists(path)]

    def _names(self, folder: str) -> list[str]:
        place = self.place(folder)
        if place != folder or not self.changed_names(folder):
            return os.listdir(place)
        shown = [name for name in os.listdir(folder) if self.shows(folder, name)]
        return shown + [entry.name for entry in self.added(folder)]

    def _upper(self, path: str) -> str:
        if is_within(path, SHARED_MEMORY):
            return self._uppers[1] + path.removeprefix(SHARED_MEMORY)
        return self._uppers[0] + path

    def _is_hidden(self, path: str) -> bool:
        while path and self._hidden:
            if path in self._hidden:
                return True
            path = path.rpartition("/")[0]
        return False

    def _hide(self, path: str) -> None:
        self._folders.clear()
        if _exists(path) and not self.let_through(path) and not self._is_hidden(path):
            self._hidden.add(path)
            self._journal.write(os.fsencode(path) + b"\0")

    def _require_removable(self, path: str, as_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(self.place(path)).st_mode) != as_folder:
            raise refusal(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self._names(path):
            raise refusal(errno.ENOTEMPTY)
        self._open_folder_of(path)

    def _open_folder_of(self, path: str) -> None:
        """Checks that the command may change the names in that folder, and has it in the layer."""
        folder = os.path.dirname(path)
        if not stat.S_ISDIR(os.stat(place := self.place(folder)).st_mode):
            raise refusal(errno.ENOTDIR)
        _require_writable(place)
        if not self.let_through(folder):
            os.makedirs(self._upper(folder), exist_ok=True)
            self.changed_at[folder] = time.time_ns()

    def _copy(self, path: str, keeps_content: bool) -> str:
        upper = self._upper(path)
        os.makedirs(upper if _is_folder(path) else os.path.dirname(upper), exist_ok=True)
        if os.path.islink(path) or (keeps_content and os.path.isfile(path)):
            try:
                shutil.copy2(path, upper, follow_symlinks=False)
            except OSError:
                with contextlib.suppress(OSError):  # half a copy must not pass for the file
                    os.unlink(upper)
                raise
        elif not _exists(upper):
            os.mknod(upper, os.lstat(path).st_mode)
        return upper

    def _copy_whole(self, path: str) -> str:
        if (place := self.place(path)) != path or self.let_through(path):
            return place
        for name in self._names(path) if _is_folder(path) else ():
            self._copy_whole(os.path.join(path, name))
        upper = self._copy(path, keeps_content=True)
        shutil.copystat(path, upper, follow_symlinks=False)
        return upper


def _require_writable(place: str) -> None:
    if not os.access(place, os.W_OK, follow_symlinks=False):
        raise refusal(errno.EACCES)
