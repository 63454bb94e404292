"""The system calls that name or change a file, and the seccomp filter that stops them."""

import errno
import platform
import struct
from dataclasses import dataclass
from typing import Literal

Action = Literal[
    "read", "open", "overwrite", "change", "create", "link", "unlink", "rmdir", "rename", "list",
    "bind", "connect", "where",
]  # fmt: skip
AT_EMPTY_PATH = 0x1000


@dataclass(frozen=True)
class Call:
    action: Action
    numbers: tuple[int | None, int | None]
    """On x86-64 and on AArch64, where it exists."""
    arguments: str
    """A letter for each: `p` is a path, `d` a descriptor that stands for the file or for the next
    path's folder, `f` the flags, `s` and `x` the room for a `stat` and a `statx`, and `-` anything
    else."""
    follows: bool = True
    """Whether it follows a link at the end of its first path, unless a flag says otherwise."""


_CALLS = {
    "open": Call("open", (2, None), "pf"),
    "openat": Call("open", (257, 56), "dpf"),
    "creat": Call("overwrite", (85, None), "p"),
    "stat": Call("read", (4, None), "ps"),
    "lstat": Call("read", (6, None), "ps", follows=False),
    "newfstatat": Call("read", (262, 79), "dpsf"),
    "statx": Call("read", (332, 291), "dpf-x"),
    "access": Call("read", (21, None), "p"),
    "faccessat": Call("read", (269, 48), "dp"),
    "faccessat2": Call("read", (439, 439), "dp-f"),
    "readlink": Call("read", (89, None), "p", follows=False),
    "readlinkat": Call("read", (267, 78), "dp", follows=False),
    "statfs": Call("read", (137, 43), "p"),
    "getxattr": Call("read", (191, 8), "p"),
    "lgetxattr": Call("read", (192, 9), "p", follows=False),
    "listxattr": Call("read", (194, 11), "p"),
    "llistxattr": Call("read", (195, 12), "p", follows=False),
    "inotify_add_watch": Call("read", (254, 27), "-p"),
    "chdir": Call("read", (80, 49), "p"),
    "execve": Call("read", (59, 221), "p"),
    "execveat": Call("read", (322, 281), "dp--f"),
    "mkdir": Call("create", (83, None), "p", follows=False),
    "mkdirat": Call("create", (258, 34), "dp", follows=False),
    "mknod": Call("create", (133, None), "p", follows=False),
    "mknodat": Call("create", (259, 33), "dp", follows=False),
    "symlink": Call("create", (88, None), "-p", follows=False),
    "symlinkat": Call("create", (266, 36), "-dp", follows=False),
    "link": Call("link", (86, None), "pp", follows=False),
    "linkat": Call("link", (265, 37), "dpdpf", follows=False),
    "unlink": Call("unlink", (87, None), "p", follows=False),
    "unlinkat": Call("unlink", (263, 35), "dpf", follows=False),
    "rmdir": Call("rmdir", (84, None), "p", follows=False),
    "rename": Call("rename", (82, None), "pp", follows=False),
    "renameat": Call("rename", (264, 38), "dpdp", follows=False),
    "renameat2": Call("rename", (316, 276), "dpdpf", follows=False),
    "truncate": Call("change", (76, 45), "p"),
    "chmod": Call("change", (90, None), "p"),
    "fchmod": Call("change", (91, 52), "d"),
    "fchmodat": Call("change", (268, 53), "dp"),
    "chown": Call("change", (92, None), "p"),
    "lchown": Call("change", (94, None), "p", follows=False),
    "fchown": Call("change", (93, 55), "d"),
    "fchownat": Call("change", (260, 54), "dp--f"),
    "utime": Call("change", (132, None), "p"),
    "utimes": Call("change", (235, None), "p"),
    "futimesat": Call("change", (261, None), "dp"),
    "utimensat": Call("change", (280, 88), "dp-f"),
    "setxattr": Call("change", (188, 5), "p"),
    "lsetxattr": Call("change", (189, 6), "p", follows=False),
    "fsetxattr": Call("change", (190, 7), "d"),
    "removexattr": Call("change", (197, 14), "p"),
    "lremovexattr": Call("change", (198, 15), "p", follows=False),
    "fremovexattr": Call("change", (199, 16), "d"),
    "getdents64": Call("list", (217, 61), "d"),
    "getcwd": Call("where", (79, 17), ""),
    "bind": Call("bind", (49, 200), ""),
    "connect": Call("connect", (42, 203), ""),
}
_MISSING = {"open_by_handle_at": (304, 265), "io_uring_setup": (425, 425), "openat2": (437, 437)}
"""These would reach files past the tracer. Programs expect older kernels to lack them."""
_FIRST_UNKNOWN = 452
"""So would some of the calls that came with Linux 6.6 and later, and all count as missing."""


@dataclass(frozen=True)
class Processor:
    column: int
    """Its place in `Call.numbers`."""
    audit_number: int
    # The rest are places among the registers that ptrace gives.
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int

    @property
    def calls(self) -> dict[int, Call]:
        numbered = ((call.numbers[self.column], call) for call in _CALLS.values())
        return {number: call for number, call in numbered if number is not None}


def this_processor() -> Processor:
    if platform.machine() == "x86_64":
        return Processor(0, 0xC000003E, 15, (14, 13, 12, 7, 9, 8), result=10, stack=19)
    if platform.machine() == "aarch64":
        return Processor(1, 0xC00000B7, 8, (0, 1, 2, 3, 4, 5), result=0, stack=31)
    raise OSError(errno.ENOSYS, f"the tracer does not know {platform.machine()}")


_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRACE, _FAIL_AS_MISSING = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _PROCESSOR_AT, _ARGUMENTS_AT = 0, 4, 16


def seccomp_filter(processor: Processor) -> list[bytes]:
    """Returns the instructions of a BPF program. All other calls run at their full speed."""

    def instruction(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)

    def when(test: int, value: int, *body: bytes) -> list[bytes]:
        return [instruction(test, value, skip_if_not=len(body)), *body]

    allow, trace, fail = (instruction(_RETURN, x) for x in (_ALLOW, _TRACE, _FAIL_AS_MISSING))
    program = [instruction(_LOAD, _PROCESSOR_AT)]
    program += [instruction(_IF_EQUAL, processor.audit_number, skip_if_so=1), fail]
    program += [instruction(_LOAD, _NUMBER_AT), *when(_IF_AT_LEAST, _FIRST_UNKNOWN, fail)]
    for numbers in _MISSING.values():
        program += when(_IF_EQUAL, numbers[processor.column], fail)
    for number, call in processor.calls.items():
        body = [trace]
        if call.action == "read" and "f" in call.arguments:  # `fstat` comes this way, and often
            flags = instruction(_LOAD, _ARGUMENTS_AT + 8 * call.arguments.index("f"))
            body = [flags, *when(_IF_ANY_BIT, AT_EMPTY_PATH, allow), trace]
        program += when(_IF_EQUAL, number, *body)
    return [*program, allow]
