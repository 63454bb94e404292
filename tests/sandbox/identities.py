"""Runs a command as another kind of user would: python identities.py IDENTITY COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

from bench.sandbox import kernel

NOBODY = 65534
_ON_X86 = platform.machine() == "x86_64"
_UNSHARE, _MOUNT, _PTRACE = (272, 165, 101) if _ON_X86 else (97, 40, 117)
_DENIED = {
    "root": [],
    "user": [],
    "container-root": [_UNSHARE, _MOUNT],
    "container-user": [_UNSHARE, _MOUNT],
    "nothing-works": [_UNSHARE, _MOUNT, _PTRACE],
}
METHODS = {
    "root": "overlay",
    "user": "overlay",
    "container-root": "trace",
    "container-user": "trace",
}


def running_as(identity, folder):
    """Hands the folder to that identity, and returns the words to put before a command."""
    import pytest  # the command is spared this import

    if identity.endswith("root") and os.geteuid():
        pytest.skip("the tests do not run as root")
    if identity.endswith("user") and not os.geteuid():
        for path in (folder, *folder.rglob("*")):
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
    return [sys.executable, __file__, identity, str(folder)]


def _open_the_way_to(paths):
    """Python and the test's folder may lie below folders that only root can enter."""
    kernel.call("unshare", 0x20000)
    kernel.call("mount", b"none", b"/", None, 0x44000, None)
    closed = {p for path in paths for p in (path, *path.parents) if not p.stat().st_mode & 0o001}
    for folder in sorted(closed - {paths[0]}):
        entries = {folder / p.relative_to(folder).parts[0] for p in paths if folder in p.parents}
        kept = {entry: os.open(entry, os.O_PATH) for entry in entries}
        kernel.call("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755")
        for entry, descriptor in kept.items():
            entry.mkdir()
            source = f"/proc/self/fd/{descriptor}".encode()
            kernel.call("mount", source, bytes(entry), None, 0x5000, None)


def _deny(numbers):
    """Does what a container's seccomp profile does."""
    program = [(0x20, 0, 0, 0)]
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    kernel.set_process_option(38, 1)
    kernel.set_process_option(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)))


def main(identity, folder, *command):
    if identity.endswith("user") and not os.geteuid():
        needed = (folder, sys.prefix, sys.base_prefix, Path(__file__).parents[2])
        _open_the_way_to([Path(each).resolve() for each in needed])
        os.chdir(Path.cwd())
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    _deny(_DENIED[identity])
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
