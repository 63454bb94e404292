"""The process between bench and a user's command. It confines the command, and adopts every
process that the command leaves behind, so that none escapes by `setsid` or a double fork.

It reads one `Order` from its socket, and answers with lines of JSON: `problem` if the command
could not be started, and `code` when it has ended. When bench closes the socket, however that
comes about, the keeper kills all of its descendants and exits.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from bench.sandbox import kernel, overlay
from bench.sandbox.order import Confinement, Order
from bench.sandbox.tracer import Tracer

_PR_SET_CHILD_SUBREAPER = 36
_NOT_STARTED = 127
_FOR_THE_COMMAND = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
"""A scheduler sends these to every process, and the keeper has to outlast the command."""


def main(descriptor: int) -> None:
    for number in _FOR_THE_COMMAND:
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    bench = socket.socket(fileno=descriptor)
    fields = json.loads(bench.makefile("rb").readline())
    confinement = fields.pop("confinement")
    order = Order(**fields, confinement=confinement and Confinement(**confinement))
    kernel.set_process_option(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        command, endings = _start(order, bench)
    except OSError as error:
        _give_up(bench, f"cannot be traced: {error.strerror}")
    threading.Thread(target=_kill_all_when_closed, args=[bench], daemon=True).start()
    for pid, status in endings:
        if pid == command:
            _tell(bench, code=os.waitstatus_to_exitcode(status))


def _start(order: Order, bench: socket.socket) -> tuple[int, Iterator[tuple[int, int]]]:
    """Returns the command's process, and the exit status of each descendant as it ends."""
    confinement = order.confinement
    tracer = Tracer(confinement) if confinement and confinement.method == "trace" else None
    wait_for_go, say_go = os.pipe()
    if command := os.fork():
        if tracer:
            tracer.attach(command)
        os.write(say_go, b"go")
        return command, tracer.follow() if tracer else _endings()
    os.close(say_go)
    if not os.read(wait_for_go, 2):
        os._exit(_NOT_STARTED)
    try:
        os.setsid()
        if tracer:
            tracer.submit()
        elif confinement:
            overlay.enter(confinement, order.folder)
    except OSError as error:
        _give_up(bench, f"cannot be confined: {error.strerror or error}")
    for number in (*_FOR_THE_COMMAND, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(order.folder)
        os.execvpe(order.words[0], order.words, order.env)
    except OSError as error:
        _give_up(bench, f"cannot be started: {error.strerror}")


def _endings() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while True:
            yield os.wait()


def _tell(bench: socket.socket, **fields: object) -> None:
    with contextlib.suppress(OSError):  # bench is gone
        bench.sendall(json.dumps(fields).encode() + b"\n")


def _give_up(bench: socket.socket, problem: str) -> NoReturn:
    _tell(bench, problem=problem)
    os._exit(_NOT_STARTED)


def _kill_all_when_closed(bench: socket.socket) -> None:
    """Goes on until the main thread finds no descendant left, since one may fork meanwhile."""
    with contextlib.suppress(OSError):
        bench.recv(1)
    while True:
        for pid in _descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:  # it grows on the way, with parents before their children
        found += children.pop(pid, [])
    return found[1:]
