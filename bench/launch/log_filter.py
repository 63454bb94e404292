"""The process that copies a program's output to its log, without the secrets. See logs.py."""

import fcntl
import os
import select
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from bench import redaction
from bench.redaction import hide_bytes

_INPUT, _LOG = 0, 1
_LONGEST_LINE = 2**18
_REACH = 2**13
"""No secret is looked for that is longer than this, with its name, where a long line is cut."""
_KEPT_BYTES = 2**14
_PAUSE_SECONDS = 0.01


class Redactor:
    """Redacts a stream that arrives in pieces, which may end in the middle of a secret."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """Returns what can be written now."""
        text = self._held + piece
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if len(text) - end > _LONGEST_LINE:
            end = _cut_between_secrets(text)
        self._held = text[end:]
        return hide_bytes(text[:end])

    def rest(self) -> bytes:
        return hide_bytes(self._held)


def _cut_between_secrets(text: bytes) -> int:
    """Returns a place near the end where cutting the text changes nothing that is hidden."""
    last = len(text) - _REACH
    for cut in range(last, last - _REACH, -61):
        before, after = text[cut - _REACH : cut], text[cut : cut + _REACH]
        if hide_bytes(before) + hide_bytes(after) == hide_bytes(before + after):
            return cut
    return last


class _Log:
    def __init__(self) -> None:
        self.unwritten = b""
        """The last output, once the disk is full. The program goes on, and the log stops."""

    def write(self, text: bytes) -> None:
        with suppress(OSError):
            while text and not self.unwritten:
                text = text[os.write(_LOG, text) :]
        self.unwritten = (self.unwritten + text)[-_KEPT_BYTES:]


def main(descriptor: int) -> None:
    """Ends when all writers have closed the pipe, or bench is gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process
    bench, redactor, log = Connection(descriptor), Redactor(), _Log()
    capacity = fcntl.fcntl(_INPUT, fcntl.F_GETPIPE_SZ)
    os.set_blocking(_INPUT, False)
    waiting = select.poll()
    waiting.register(_INPUT, select.POLLIN)
    waiting.register(bench, select.POLLIN)

    def copy() -> int | None:
        """Empties the pipe. Returns the number of bytes, or None if no more can come."""
        count = 0
        with suppress(BlockingIOError):
            while count <= capacity:  # a program that never pauses must not keep bench waiting
                if not (piece := os.read(_INPUT, _LONGEST_LINE)):
                    return None
                log.write(redactor.feed(piece))
                count += len(piece)
        return count

    with suppress(EOFError, OSError):
        redaction.known.update(bench.recv())
        bench.send_bytes(b"")
        while True:
            waiting.poll()
            is_asked = bench.poll()
            if (count := copy()) is None:
                break
            if is_asked:
                bench.recv_bytes()
                bench.send_bytes(log.unwritten + redactor.rest())
            elif count < capacity // 64:
                bench.poll(_PAUSE_SECONDS)  # or each print would have to wake this process
    log.write(redactor.rest())
    with suppress(EOFError, OSError):
        while log.unwritten:
            bench.recv_bytes()
            bench.send_bytes(log.unwritten)
