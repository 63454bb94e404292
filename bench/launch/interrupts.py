"""Ctrl-C and a scheduler's signals: end at once, or after a checkpoint if there is one to make."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@dataclass
class _State:
    deferred: bool = False
    requested: bool = False
    pressed: bool = False


_state = _State()


def heeded() -> list[signal.Signals]:
    """An ignored SIGHUP (nohup) stays ignored. An ignored SIGINT (a background job) does not."""
    return [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def handled() -> Iterator[None]:
    """Makes a scheduler's signals and a closed terminal act as Ctrl-C does."""
    raise_if_requested()  # a signal may have come as the experiment before was ending
    earlier = {number: signal.signal(number, lambda n, _: request(n)) for number in heeded()}
    try:
        yield
    finally:
        if not _state.requested:  # a scheduler's next signal must not cut the shutdown short
            for number, handler in earlier.items():
                signal.signal(number, handler)


def request(number: int = signal.SIGTERM) -> None:
    """Only a second Ctrl-C ends a deferral, since a scheduler repeats its signals by itself."""
    first, again = not _state.requested, number == signal.SIGINT and _state.pressed
    _state.requested = True
    _state.pressed |= number == signal.SIGINT
    if again or (first and not _state.deferred):
        raise KeyboardInterrupt


@contextmanager
def deferred(on: bool = True) -> Iterator[None]:
    """Inside this block an interrupt is only noted, and `pending` reports it."""
    _state.deferred = on
    try:
        yield
    finally:
        _state.deferred = False


def raise_if_requested() -> None:
    if _state.requested:
        raise KeyboardInterrupt


def pending() -> bool:
    return _state.deferred and _state.requested
