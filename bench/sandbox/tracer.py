"""Confines a command where nothing can be mounted, as in a container that forbids user namespaces.

A seccomp filter has the kernel stop the command and all its descendants at each system call that
names a file, and the keeper redirects that call through ptrace. Without the keeper such a call
fails. Where the kernel has Landlock, that also denies any write that a fault here would let by.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import struct
import time
from collections.abc import Iterator

from bench.sandbox import kernel
from bench.sandbox.order import BUSY_FILE, KERNEL_FOLDERS, Confinement
from bench.sandbox.redirect import Redirector
from bench.sandbox.stopped_call import StoppedCall
from bench.sandbox.system_calls import seccomp_filter, this_processor
from bench.sandbox.view import View

_PTRACE_CONT, _PTRACE_SYSCALL, _PTRACE_SEIZE, _PTRACE_LISTEN = 7, 24, 0x4206, 0x4208
_MARK_CALLS, _FOLLOW_FORKS_AND_THREADS, _FOLLOW_SECCOMP, _KILL_ON_EXIT = 0x1, 0xE, 0x80, 0x100000
_EVENT_SECCOMP, _EVENT_STOP, _END_OF_CALL = 7, 128, signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _PR_SET_NO_NEW_PRIVS = 22, 2, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_LANDLOCK_FILE_WRITES = 0x4002
"""Writing to a file, and truncating it."""
_LANDLOCK_WRITES = _LANDLOCK_FILE_WRITES | 0x3FF0
"""Those, and removing, making and moving any kind of entry in a folder."""


class Tracer:
    def __init__(self, confinement: Confinement) -> None:
        self._processor = this_processor()
        self._redirector = Redirector(View(confinement), confinement.layer)
        with open(f"{confinement.layer}/{BUSY_FILE}", "w+b", 0) as file:
            size = file.write(struct.pack("d", 0))
            self._busy_seconds = memoryview(mmap.mmap(file.fileno(), size)).cast("d")
        kernel.set_process_option(_PR_SET_NO_NEW_PRIVS, 1)
        layers = confinement.layer, confinement.memory_layer
        _deny_writes_outside([*layers, *confinement.through.values(), *KERNEL_FOLDERS])

    def attach(self, pid: int) -> None:
        options = _MARK_CALLS | _FOLLOW_FORKS_AND_THREADS | _FOLLOW_SECCOMP | _KILL_ON_EXIT
        kernel.call("ptrace", _PTRACE_SEIZE, pid, 0, options)

    def submit(self) -> None:
        """The command's process calls this, once the keeper is attached to it."""
        program = seccomp_filter(self._processor)
        code = ctypes.create_string_buffer(b"".join(program))
        described = struct.pack("HP", len(program), ctypes.addressof(code))
        kernel.set_process_option(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, described)

    def follow(self) -> Iterator[tuple[int, int]]:
        """Serves the threads until none is left, and yields each one's exit status."""
        calls, under_way = self._processor.calls, dict[int, StoppedCall]()
        while True:
            try:
                thread, status = os.waitpid(-1, _ALL_THREADS)
            except ChildProcessError:
                return
            if not os.WIFSTOPPED(status):
                under_way.pop(thread, None)
                yield thread, status
                continue
            event, number = status >> 16, os.WSTOPSIG(status)
            request, passed_on = _PTRACE_CONT, 0
            with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                if event == _EVENT_SECCOMP:
                    began, stopped = time.thread_time(), StoppedCall(thread, self._processor)
                    if call := calls.get(stopped.number):
                        self._redirector.handle(stopped, call)
                    if stopped.begin():
                        under_way[thread], request = stopped, _PTRACE_SYSCALL
                    self._busy_seconds[0] += time.thread_time() - began
                elif number == _END_OF_CALL:
                    if ended := under_way.pop(thread, None):
                        ended.end()
                elif event == _EVENT_STOP and number != signal.SIGTRAP:
                    request = _PTRACE_LISTEN  # it stays stopped until SIGCONT, as in lockstep
                elif not event:
                    passed_on = number
                kernel.call("ptrace", request, thread, 0, passed_on)


def _deny_writes_outside(paths: list[str]) -> None:
    """Holds for the keeper too. Before its version 3, Landlock would also break some renames."""
    if kernel.libc.syscall(_LANDLOCK_CREATE, None, None, 1) < 3:
        return
    rules = kernel.call("syscall", _LANDLOCK_CREATE, struct.pack("Q", _LANDLOCK_WRITES), 8, 0)
    for path in paths:
        allowed = _LANDLOCK_WRITES if os.path.isdir(path) else _LANDLOCK_FILE_WRITES
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, descriptor)
        kernel.call("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
        os.close(descriptor)
    kernel.call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)
