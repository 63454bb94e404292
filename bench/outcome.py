"""Tell `bench.run` how the command that it started has ended, apart from any text for people.

The fields go to standard output as JSON, behind a mark that the caller chose. Unlike a file or a
pipe of its own, that also arrives when Slurm runs the command on another host.
"""

import json
import os

VARIABLE = "BENCH_OUTCOME_MARK"


def tell(**fields: object) -> None:
    if mark := os.environ.get(VARIABLE):
        os.write(1, f"{mark}{json.dumps(fields)}\n".encode())
