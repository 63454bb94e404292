"""Run one part of a benchmark in a process of its own, so that it can fail or hang alone."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from bench.launch import process
from bench.worker.boot import die_with


class PartFailed(Exception):
    """The part raised an error, or its process died."""


def within(seconds: float, part: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Yield what `part` yields. Raise TimeoutError once it has had `seconds`, or PartFailed.

    The ranks that the part has launched end with its process.
    """
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    # A killed process cannot remove its temporary files, so they go in a folder of ours.
    with ours, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        child = context.Process(target=_serve, args=(part, theirs, os.getpid(), scratch))
        with theirs:
            child.start()
        try:
            while ours.poll(max(0, deadline - time.monotonic())):
                kind, value = ours.recv()
                if kind == "end":
                    return
                if kind == "error":
                    raise PartFailed(value)
                yield value
            raise TimeoutError(f"It was stopped at its deadline of {seconds:.0f} s.")
        except EOFError:
            child.join()
            raise PartFailed(f"Its process ended with code {child.exitcode}.") from None
        finally:
            child.kill()
            child.join()


def _serve(part: Callable[[], Iterator[Any]], line: Connection, parent: int, scratch: str) -> None:
    die_with(parent)
    tempfile.tempdir = scratch
    process._reaper()  # now, or threads that start ranks together could start one each
    try:
        for value in part():
            line.send(("value", value))
    except Exception as error:
        traceback.print_exc()
        line.send(("error", f"{type(error).__name__}: {error}"))
    else:
        line.send(("end", None))
