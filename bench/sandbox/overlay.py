"""Confines a process with overlayfs, at the full speed of the file system.

The process gets a mount namespace and a new root, in which every file system is covered by an
overlay. That takes CAP_SYS_ADMIN, or else a user namespace.
"""

import contextlib
import errno
import os
import re
import stat

from bench.sandbox import kernel
from bench.sandbox.order import KERNEL_FOLDERS, SHARED_MEMORY, Confinement, is_within

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_SYSTEM_FOLDERS = (*KERNEL_FOLDERS, "/boot", "/efi")


def enter(confinement: Confinement, folder: str) -> None:
    """Raises OSError if a command that starts in `folder` could not work as usual here."""
    try:
        kernel.call("unshare", _CLONE_NEWNS)
        is_privileged = True
    except PermissionError:
        _enter_user_namespace(folder)
        is_privileged = False
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    root = _NewRoot(confinement, is_privileged)
    root.cover("/")
    for path in KERNEL_FOLDERS:
        root.bind(path, path)
    if os.path.isdir(SHARED_MEMORY):
        root.overlay(SHARED_MEMORY)
    for path in _sockets():
        with contextlib.suppress(OSError):  # it is gone, or not ours to see
            root.bind(path, path)
    for path, real in sorted(confinement.through.items()):
        root.bind(real, path)
    os.chroot(root.path)


def _enter_user_namespace(folder: str) -> None:
    user, group, found = os.geteuid(), os.getegid(), os.stat(folder)
    if os.access(folder, os.W_OK) and (found.st_uid, found.st_gid) != (user, group):
        raise OSError(f"{folder} has another owner or group, whose files overlayfs cannot copy")
    kernel.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


class _NewRoot:
    def __init__(self, confinement: Confinement, is_privileged: bool) -> None:
        self._confinement, self._is_privileged = confinement, is_privileged
        self._mount_points = _mount_points()
        self.path = f"{confinement.layer}/root"
        os.mkdir(self.path)

    def cover(self, top: str) -> None:
        """Shows the real `top` and all below it, under overlays or else read-only."""
        if top in KERNEL_FOLDERS:
            return
        below = [each for each in self._mount_points if each != top and is_within(each, top)]
        try:
            if below and not self._is_privileged:
                return self._cover_each_entry(top)
            self.overlay(top)
        except OSError:  # a single file, or a file system that overlayfs refuses
            if top == "/":
                raise
            return self._bind_read_only(top)
        for path in below:
            if not any(is_within(path, other) for other in below if other != path):
                self.cover(path)

    def overlay(self, top: str) -> None:
        upper = self._confinement.upper(top)
        work = "/work/".join(upper.rsplit("/upper/", 1))
        os.makedirs(work)
        self._make_upper(top, upper)
        # Descriptors spare us the quoting of commas and colons.
        descriptors = [os.open(each, os.O_PATH | os.O_DIRECTORY) for each in (top, upper, work)]
        names = [f"/proc/self/fd/{each}" for each in descriptors]
        options = "lowerdir={},upperdir={},workdir={},index=off,".format(*names)
        options += "redirect_dir=on" if self._is_privileged else "userxattr"
        flags = _MS_RDONLY if os.statvfs(top).f_flag & os.ST_RDONLY else 0
        try:
            _mount("overlay", self.path + top, "overlay", flags, options)
        finally:
            for each in descriptors:
                os.close(each)

    def bind(self, real: str, path: str) -> None:
        _mount(real, self.path + path, flags=_MS_BIND | _MS_REC)

    def _make_upper(self, top: str, upper: str) -> None:
        """In a user namespace, overlayfs cannot copy a folder that belongs to someone else, such as
        /home on the way to the user's own. So the likely ones are made beforehand."""
        os.makedirs(upper, exist_ok=True)
        if self._is_privileged:
            found = os.stat(top)
            os.chown(upper, found.st_uid, found.st_gid)
            return os.chmod(upper, stat.S_IMODE(found.st_mode))
        for path in self._confinement.used:
            if is_within(path, top):
                os.makedirs(upper + path.removeprefix(top), exist_ok=True)

    def _cover_each_entry(self, top: str) -> None:
        """In a user namespace, overlayfs refuses a folder that has a mount below it."""
        entries, target = list(os.scandir(top)), self.path + top
        _mount("tmpfs", target, "tmpfs")
        for entry in entries:
            inside = self.path + entry.path
            if entry.is_symlink():
                os.symlink(os.readlink(entry), inside)
                continue
            if entry.is_dir():
                os.mkdir(inside)
            else:
                os.close(os.open(inside, os.O_CREAT))
            self.cover(entry.path)
        _make_read_only(target, 0)

    def _bind_read_only(self, top: str) -> None:
        try:
            self.bind(top, top)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOENT, errno.ENOTCONN, errno.ESTALE):
                raise
        else:
            _make_read_only(self.path + top, _AT_RECURSIVE)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    try:
        kernel.call("mount", *map(os.fsencode, (source, target, kind)), flags, os.fsencode(options))
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} ({source})") from None


def _make_read_only(target: str, flags: int) -> None:
    attributes = _MS_RDONLY.to_bytes(32, "little")  # struct mount_attr, of which `attr_set` leads
    path = os.fsencode(target)
    kernel.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, len(attributes))


def _mount_points() -> list[str]:
    found = set()
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            escaped, kind = line.split()[4], line.partition(b" - ")[2].split()[0]
            path = os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), escaped))
            if kind == b"autofs" and not any(is_within(path, each) for each in _SYSTEM_FOLDERS):
                raise OSError(f"{path} is mounted on demand, which an overlay would not follow")
            found.add(path)
    return sorted(found)


def _sockets() -> set[str]:
    """A socket cannot be reached through an overlay. Services such as nscd and MPS need theirs."""
    with open("/proc/net/unix", "rb") as lines:
        paths = {os.fsdecode(line.rstrip(b"\n").split(None, 7)[-1]) for line in lines}
    real = {os.path.realpath(path) for path in paths if path.startswith("/")}
    return {path for path in real if os.path.exists(path) and not os.path.isfile(path)}
