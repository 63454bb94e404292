"""Runs a workflow for Python or the nightly gate in a process of its own, with its own signals.

The child reports its result as JSON on standard output, behind a mark that the parent chose. Unlike
a file or a pipe, that also arrives when Slurm runs the child on another host.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench import handover
from bench.cluster.launchers import ClusterOptions
from bench.errors import BenchError, ExperimentError, explain_os_errors
from bench.exits import exit_on_error
from bench.planning.request import CheckOptions, RunOptions
from bench.redaction import hide

_MODULE = "bench.experiment.subprocess_run"


@dataclass(frozen=True)
class _Result:
    folder: str | None = None
    has_runs: bool = False
    """Also true when a host was lost or the disk filled, since the experiment can be resumed."""
    error: str | None = None
    answer: dict[str, Any] | None = None


def run_in_subprocess(options: RunOptions, cluster: ClusterOptions | None = None) -> Path:
    return Path(str(_call("run", options, cluster).folder))


def preview_in_subprocess(options: RunOptions, cluster: ClusterOptions) -> None:
    """Raises the error that `run_in_subprocess` would raise before it trains anything."""
    _call("preview", options, cluster)


def check_in_subprocess(options: RunOptions) -> dict[str, Any]:
    return _call("check", options, None).answer or {}


def _call(workflow: str, options: RunOptions, cluster: ClusterOptions | None) -> _Result:
    mark, result = secrets.token_hex(8), _Result()
    place = json.dumps(asdict(cluster or ClusterOptions(())))
    words, variables = handover.split([_MODULE, workflow, mark, options.model_dump_json(), place])
    with explain_os_errors(f"Cannot start bench {workflow}", "Its arguments may have 128 KiB."):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", *words],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    with child:
        try:
            for line in child.stdout or ():
                text, _, fields = line.partition(mark)
                print(text, end="", file=sys.stderr)
                result = replace(result, **json.loads(fields or "{}"))
        except KeyboardInterrupt:
            child.send_signal(signal.SIGTERM)  # a notebook interrupts only its own process
            print(child.communicate()[0], end="", file=sys.stderr)
            raise
    if result.answer or (result.folder and result.has_runs):
        return result
    kept = f" What it had done is in {result.folder}." if result.folder else ""
    crash = f"bench {workflow} ended unexpectedly, with code {child.returncode}.{kept}"
    raise BenchError(result.error or crash)


def _main(workflow: str, mark: str, options: str, place: str) -> None:
    from bench.experiment.check import check  # the parent is spared these imports
    from bench.experiment.run import preview, run
    from bench.report import plain, terminal, verdict_files

    def tell(**fields: object) -> None:
        # The live display replaces sys.stdout, and would wrap this line.
        os.write(1, f"{mark}{json.dumps(fields)}\n".encode())

    try:
        if workflow == "check":
            found = check(CheckOptions(**json.loads(options)))
            return tell(answer=json.loads(plain.to_json(verdict_files.check_data(found))))
        asked = RunOptions(**json.loads(options))
        command = [_MODULE, workflow, mark, options, place]
        cluster = ClusterOptions(**json.loads(place) | {"command": command})
        if workflow == "preview":
            preview(asked, cluster)
            return tell(answer={"is_sound": True})
        outcome = run(asked, cluster, lambda folder: tell(folder=str(folder)))
    except BenchError as error:
        tell(error=hide(str(error)), has_runs=isinstance(error, ExperimentError))
        raise
    print(terminal.findings(outcome.group, outcome.folder), flush=True)
    tell(has_runs=True)


if __name__ == "__main__":
    with exit_on_error():
        _main(sys.argv[1], *handover.received())
