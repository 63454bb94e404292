"""An arm's interpreter, in which bench calls whatever needs torch. bench never imports it."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.launch import process
from bench.launch.logs import open_log
from bench.launch.scratch import ScratchFolder
from bench.textfile import expanded

# Everything is downloaded before a child starts, so none of them may touch the network.
OFFLINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Environment:
    python: str = sys.executable
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, python: str | None, variables: Mapping[str, str]) -> "Environment":
        found = shutil.which(expanded(python)) if python else sys.executable
        if not found:
            raise BenchError(
                f"python={python} is not a program. Give an interpreter, such as "
                "/envs/old/bin/python."
            )
        # Not resolved: a virtual environment's python is a link to one outside it.
        return cls(str(Path(found).absolute()), tuple(sorted(variables.items())))

    def ask(self, function: str, arguments: Sequence[Any], plugins: Iterable[str] = ()) -> Any:
        """Call `module:function` in this environment. Arguments and result travel as JSON."""
        with ScratchFolder() as scratch:
            output, log = scratch / "reply.json", scratch / "log"
            command = process.Call(
                self.python,
                "bench.worker.reply:main",
                [function, arguments, str(output)],
                plugins=plugins,
            ).command()
            with open_log(log) as file:
                try:
                    child = process.start(command, file, env=OFFLINE_ENV | dict(self.variables))
                except OSError as error:
                    raise BenchError(f"{error.strerror}.") from None
            try:
                child.wait()
            finally:
                process.kill(child)
            if not output.exists():
                raise BenchError(f"it exited with {child.returncode}. {process.last_lines(log, 3)}")
            reply = json.loads(output.read_text())
        if "error" in reply:
            raise BenchError(reply["error"])
        return reply["value"]
