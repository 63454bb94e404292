"""Calls into the C library for what the `os` module lacks."""

import ctypes
import os
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = libc.ptrace.restype = libc.process_vm_readv.restype = ctypes.c_long


def call(function: str, *arguments: Any) -> int:
    """Passes whole numbers at their full width, and raises OSError if the function fails."""
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*wide)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def set_process_option(option: int, *values: Any) -> None:
    """The kernel refuses some options unless the unused arguments are zero."""
    call("prctl", option, *values, *[0] * (4 - len(values)))
