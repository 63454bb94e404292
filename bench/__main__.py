"""`python -m bench`."""

import sys

from bench import handover
from bench.cli import main

if __name__ == "__main__":
    main([*sys.argv[1:], *handover.received()], prog_name="bench")
