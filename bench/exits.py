"""How a bench process ends on an error or an interrupt."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bench.errors import BenchError
from bench.units import printable

INTERRUPTED = 130


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends the process with a message and an exit code, in place of a traceback."""
    try:
        yield
    except BenchError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # the terminal may be what has gone
            print(printable(str(interrupt)) or "Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
