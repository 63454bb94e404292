"""How a bench process ends on an error or an interrupt."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from bench.errors import BenchError, is_disk_full
from bench.redaction import hide
from bench.units import printable

INTERRUPTED = 130


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends the process with a message and an exit code, in place of a traceback."""
    try:
        yield
    except BenchError as error:
        _exit(str(error), error.exit_code)
    except MemoryError:
        _exit("bench ran out of memory. Give it more, or give it fewer or smaller files.", 2)
    except OSError as error:
        if not is_disk_full(error):
            raise
        _exit(f"{error}. Free some room, or raise `ulimit -f` or the disk quota.", 1)
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # the terminal may be what has gone
            print(printable(str(interrupt)) or "Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _exit(message: str, code: int) -> NoReturn:
    print(f"Error: {printable(hide(message))}", file=sys.stderr)
    sys.exit(code)


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlive_closed_pipes() -> None:
    """Lets a command finish, with its own exit code, after a reader such as `head` has gone."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            wrapped = io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, wrapped)
