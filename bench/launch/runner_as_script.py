"""Lets the observer watch a runner, so that it can be compared with a user's script.

bench launches this module as it would launch a script, and the module starts the runner's ranks.
"""

import pickle
import sys
from pathlib import Path

from bench.collect.progress import Display
from bench.launch.program import Program
from bench.launch.rank_run import RankRun
from bench.launch.scratch import ScratchFolder
from bench.launch.spec import LaunchSpec
from bench.launch.turns import drive


def program(spec: LaunchSpec, folder: Path) -> Program:
    """`folder` must exist for as long as the program is used."""
    (file := folder / "spec.pickle").write_bytes(pickle.dumps(spec))
    return Program([sys.executable, "-m", __name__, str(file)], folder, {})


def main(file: Path) -> None:
    spec: LaunchSpec = pickle.loads(file.read_bytes())
    with ScratchFolder() as folder, Display() as display:
        run = RankRun(spec, folder)
        drive([run], spec.last_step, display)
    sys.exit(run.error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
