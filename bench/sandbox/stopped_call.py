"""A thread that ptrace has stopped in a system call: its arguments, its memory and its result."""

import ctypes
import errno
import os
from collections.abc import Callable

from bench.sandbox import kernel
from bench.sandbox.system_calls import Processor
from bench.sandbox.view import refusal

_PTRACE_GETREGSET, _PTRACE_SETREGSET, _GENERAL_REGISTERS = 0x4204, 0x4205, 1
_LONGEST_PATH = 4096
_RED_ZONE = 128
"""A function may keep values in so many bytes below the stack pointer."""
_Span = ctypes.c_size_t * 2
"""A `struct iovec`: an address and a length."""


class StoppedCall:
    def __init__(self, thread: int, processor: Processor) -> None:
        self.thread, self._processor = thread, processor
        self._registers = (ctypes.c_long * 34)()
        self._transfer(_PTRACE_GETREGSET)
        self.number: int = self._registers[processor.number]
        self.arguments: list[int] = [self._registers[each] for each in processor.arguments]
        self.amend: Callable[[int], int] | None = None
        """It is given the kernel's result, and returns the one that the thread is to see."""
        self._replaced: dict[int, int] = {}
        self._free = self._registers[processor.stack] - _RED_ZONE

    def integer(self, position: int) -> int:
        """Reads an `int`, which leaves the upper half of its register undefined."""
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        spans = _Span(ctypes.addressof(buffer), size), 1, _Span(address, size), 1
        count = kernel.call("process_vm_readv", self.thread, *spans, 0)
        return buffer.raw[:count]

    def text(self, position: int) -> str:
        """Reads a path. A null pointer counts as an empty one."""
        if not (address := self.arguments[position]):
            return ""
        text, end, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        if not end:
            raise refusal(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def write(self, address: int, data: bytes) -> None:
        """Unlike `process_vm_writev`, this makes the stack grow if it has to."""
        with open(f"/proc/{self.thread}/mem", "r+b", 0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def replace(self, position: int, value: int | bytes) -> None:
        """Changes an argument for this call alone. Bytes go on the unused part of the stack."""
        if isinstance(value, bytes):
            self._free -= len(value) + 1
            self.write(self._free, value + b"\0")
            value = self._free
        self._replaced[position] = value

    def begin(self) -> bool:
        """Call this before the thread goes on. Returns whether `end` has to follow."""
        for position, value in self._replaced.items():
            self._registers[self._processor.arguments[position]] = value
        if self._replaced:
            self._transfer(_PTRACE_SETREGSET)
        return bool(self._replaced or self.amend)

    def end(self) -> None:
        """Compilers count on a system call to leave its arguments in their registers."""
        self._transfer(_PTRACE_GETREGSET)
        result = self._registers[self._processor.result]
        for position in self._replaced:
            self._registers[self._processor.arguments[position]] = self.arguments[position]
        try:
            result = self.amend(result) if self.amend else result
        except OSError as error:
            result = -(error.errno or errno.EIO)
        self._registers[self._processor.result] = result
        self._transfer(_PTRACE_SETREGSET)

    def _transfer(self, request: int) -> None:
        span = _Span(ctypes.addressof(self._registers), ctypes.sizeof(self._registers))
        kernel.call("ptrace", request, self.thread, _GENERAL_REGISTERS, span)
