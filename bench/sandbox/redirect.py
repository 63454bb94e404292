"""Makes each stopped system call act on the `View`, mostly by giving it another path."""

import contextlib
import errno
import hashlib
import os
import socket
import struct
import tempfile
from dataclasses import dataclass

from bench.sandbox.stopped_call import StoppedCall
from bench.sandbox.system_calls import Call
from bench.sandbox.view import View, refusal

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_RENAME_NOREPLACE = 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_ENTRY = struct.Struct("QqHB")
"""The start of a `struct linux_dirent64`: inode, offset, size and type. The name follows."""
_MODIFIED = {"s": (88, "qq"), "x": (112, "qI")}
"""Where a `stat` and a `statx` have the time of the last change."""
_UNIX = struct.pack("H", socket.AF_UNIX)


@dataclass(frozen=True)
class _Named:
    """A file that a call names."""

    path: str
    is_plain: bool
    """Whether the argument, as it is, leads to the real file of that path."""
    position: int | None
    """That of the argument, or None if a descriptor stands for the file."""
    ending: str = ""
    """A closing slash, which asks for a folder."""


class Redirector:
    def __init__(self, view: View, layer: str) -> None:
        self._view = view
        self._unlisted: dict[tuple[int, int], list[bytes]] = {}
        """For a thread and its open folder, the added entries that it has yet to be given."""
        self._links = tempfile.mkdtemp(dir=layer)
        self._links_shortly = f"/proc/{os.getpid()}/fd/{os.open(self._links, os.O_PATH)}"

    def handle(self, stopped: StoppedCall, call: Call) -> None:
        try:
            if call.action == "list":
                self._list(stopped)
            elif call.action == "where":
                self._where(stopped)
            elif call.action in ("bind", "connect"):
                self._socket(stopped, creates=call.action == "bind")
            else:
                self._file(stopped, call)
        except OSError as error:
            _answer(stopped, call, -(error.errno or errno.EIO))

    def _file(self, stopped: StoppedCall, call: Call) -> None:
        view, action = self._view, call.action
        flags = stopped.integer(call.arguments.index("f")) if "f" in call.arguments else 0
        named = self._named(stopped, call, _follows(call, flags))
        first, last = named[0], named[-1]
        if all(view.let_through(each.path) for each in named) or (
            first.position is None and action != "link"
        ):
            places = [view.place(each.path) for each in named]
            if action == "change" and first.is_plain and not view.let_through(first.path):
                return _answer(stopped, call, 0)  # the descriptor is open on a real file
        elif action in ("unlink", "rmdir"):
            view.remove(first.path, as_folder=action == "rmdir" or bool(flags & _AT_REMOVEDIR))
            return _answer(stopped, call, 0)
        elif action == "rename":
            if flags & ~_RENAME_NOREPLACE:
                raise refusal(errno.EINVAL)
            view.rename(first.path, last.path, replaces=not flags)
            return _answer(stopped, call, 0)
        elif action == "link":
            os.lstat(view.place(first.path))
            places = [view.to_change(first.path), view.to_create(last.path)]
        else:
            places = [self._place(first.path, call, flags)]
            if places[0] == first.path and first.path in view.changed_at:
                _show_time(stopped, call, view.changed_at[first.path])
        for each, place in zip(named, places, strict=True):
            if each.position is not None and not (each.is_plain and place == each.path):
                stopped.replace(each.position, os.fsencode(place + each.ending))
            elif action == "link" and place != each.path and each.is_plain:
                raise refusal(errno.EXDEV)  # a link made from a descriptor would be the real file

    def _place(self, path: str, call: Call, flags: int) -> str:
        view = self._view
        if call.action == "read":
            return view.place(path)
        if call.action == "create":
            return view.to_create(path)
        if call.action == "change":
            os.lstat(view.place(path))
            return view.to_change(path)
        if call.action == "overwrite":
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.lexists(view.place(path))):
            return view.to_create(path)
        if not flags & _WRITING or flags & os.O_PATH:
            return view.place(path)
        if not os.access(place := view.place(path), os.W_OK):
            raise refusal(errno.EACCES if os.path.lexists(place) else errno.ENOENT)
        return view.to_change(path, keeps_content=not flags & os.O_TRUNC)

    def _named(self, stopped: StoppedCall, call: Call, follows: bool) -> list[_Named]:
        view, named, descriptor = self._view, list[_Named](), _AT_FDCWD
        for position, letter in enumerate(call.arguments):
            if letter == "d":
                descriptor = stopped.integer(position)
            if letter != "p" and call.arguments != "d":
                continue
            text = stopped.text(position) if letter == "p" else ""
            if not text and descriptor == _AT_FDCWD:
                raise refusal(errno.ENOENT)
            start = "" if text.startswith("/") else _opened(stopped.thread, descriptor)
            folder = view.path_of(start)
            if text:
                ending = "/" if text.endswith("/") else ""
                whole = view.path_of(os.path.join(folder, text.rstrip("/") or "/"))
                to_the_end = not named and (follows or (bool(ending) and call.action == "read"))
                path, is_plain = view.resolve(whole, to_the_end, stopped.thread)
                is_plain = is_plain and view.path_of(text) == text and folder == start
                named.append(_Named(path, is_plain, position, ending))
            else:
                named.append(_Named(folder, folder == start, None))
        return named

    def _where(self, stopped: StoppedCall) -> None:
        """A folder that the command has made goes by its own name, and not by the layer's."""
        place = _opened(stopped.thread, _AT_FDCWD)
        if (path := self._view.path_of(place)) == place:
            return

        def amend(size: int) -> int:
            if size < 0:
                return size
            stopped.write(stopped.arguments[0], name := os.fsencode(path) + b"\0")
            return len(name)

        stopped.amend = amend

    def _socket(self, stopped: StoppedCall, creates: bool) -> None:
        address = stopped.read(stopped.arguments[1], min(max(stopped.integer(2), 0), 128))
        text = os.fsdecode(address[2:].partition(b"\0")[0])
        if not (address.startswith(_UNIX) and text):  # it is no file
            return
        whole = self._view.path_of(os.path.join(_opened(stopped.thread, _AT_FDCWD), text))
        path, _ = self._view.resolve(whole, not creates, stopped.thread)
        try:
            place = self._view.to_create(path) if creates else self._view.place(path)
        except FileExistsError:
            raise refusal(errno.EADDRINUSE) from None
        if place != os.path.normpath(whole):
            stopped.replace(1, address := _UNIX + os.fsencode(self._shortened(place)))
            stopped.replace(2, len(address))

    def _shortened(self, place: str) -> str:
        """A socket's path may have only 107 bytes, so its folder is reached through a link."""
        folder, name = os.path.split(place)
        link = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        with contextlib.suppress(FileExistsError):
            os.symlink(folder, f"{self._links}/{link}")
        return f"{self._links_shortly}/{link}/{name}"

    def _list(self, stopped: StoppedCall) -> None:
        """The kernel lists the real folder. Its entries are filtered, and the added ones follow."""
        view, descriptor = self._view, stopped.integer(0)
        folder = _opened(stopped.thread, descriptor)
        if view.path_of(folder) != folder or not view.changed_names(folder):
            return
        key, (address, room) = (stopped.thread, descriptor), stopped.arguments[1:3]

        def amend(size: int) -> int:
            if size < 0:
                return size
            if size:
                self._unlisted.pop(key, None)
                data = self._without_hidden(folder, stopped.read(address, size))
            else:
                if key not in self._unlisted:
                    self._unlisted[key] = list(map(_packed, view.added(folder)))
                data, left = b"", self._unlisted[key]
                while left and len(data) + len(left[-1]) <= room:
                    data += left.pop()
                if not data:
                    del self._unlisted[key]
            stopped.write(address, data)
            return len(data)

        stopped.amend = amend

    def _without_hidden(self, folder: str, data: bytes) -> bytes:
        kept, at = [], 0
        while at < len(data):
            entry = data[at : at + _ENTRY.unpack_from(data, at)[2]]
            if self._view.shows(folder, os.fsdecode(entry[_ENTRY.size :].partition(b"\0")[0])):
                kept.append(entry)
            at += len(entry)
        return b"".join(kept) or _entry(1, b".")  # nothing at all would mean the end of the list


def _follows(call: Call, flags: int) -> bool:
    if call.action == "open":
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        return not (flags & os.O_NOFOLLOW or is_exclusive)
    if call.action == "link":
        return bool(flags & _AT_SYMLINK_FOLLOW)
    return call.follows and not flags & _AT_SYMLINK_NOFOLLOW


def _opened(thread: int, descriptor: int) -> str:
    name = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    try:
        place = os.readlink(f"/proc/{thread}/{name}")
    except FileNotFoundError:
        raise refusal(errno.EBADF) from None
    return place if place.startswith("/") else f"/proc/{thread}/{name}"  # such as a pipe


def _answer(stopped: StoppedCall, call: Call, result: int) -> None:
    """Spoils the call's arguments, so that the kernel does nothing, and puts `result` in."""
    paths = [position for position, letter in enumerate(call.arguments) if letter == "p"]
    for position in paths or [0]:
        stopped.replace(position, -1)  # neither an address nor a descriptor
    stopped.amend = lambda _: result


def _show_time(stopped: StoppedCall, call: Call, nanoseconds: int) -> None:
    """A real folder keeps its old time, and Python would not look in it for a new module."""

    def amend(result: int) -> int:
        for letter, (offset, layout) in _MODIFIED.items():
            if letter in call.arguments and result == 0:
                address = stopped.arguments[call.arguments.index(letter)] + offset
                stopped.write(address, struct.pack(layout, *divmod(nanoseconds, 10**9)))
        return result

    if call.action == "read":
        stopped.amend = amend


def _packed(entry: os.DirEntry[str]) -> bytes:
    return _entry(entry.inode(), os.fsencode(entry.name))


def _entry(inode: int, name: bytes) -> bytes:
    """Its type is left unknown, as on some file systems, and so the reader looks it up."""
    size = (_ENTRY.size + len(name) + 8) // 8 * 8
    return (_ENTRY.pack(inode, 0, size, 0) + name).ljust(size, b"\0")
