"""Start the `bench` command as a fork of one process that has imported everything it needs."""

import atexit
import gc
import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import psutil

from tests.forking import fork_ranks

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *fork_ranks.LIBRARIES,
        *(f"bench_runners.{name}" for name in ("ddp", "deepspeed", "fsdp", "horovod", "trainer")),
        "transformers.trainer",
        "bench.cli",
        "bench.experiment.resume",
        "bench.report.document",
        "pytest",
        __name__,
    ]
)


class WarmBench(psutil.Process):
    """Has the parts of psutil.Popen that the tests use."""

    def __init__(self, arguments, env, cwd, stdout, stderr, prepare):
        place = (dict(env), str(Path(cwd or ".").absolute()), str(stdout), str(stderr))
        self._child = _SERVER.Process(target=_main, args=(arguments, *place, prepare))
        self._child.start()
        super().__init__(self._child.pid)

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        assert self.poll() is not None, f"bench has not ended after {timeout} s"
        return self.poll()


def _main(arguments, env, cwd, stdout, stderr, prepare):
    from bench.cli import main

    gc.freeze()  # a collection would walk, and so copy, all that the server has imported
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    for target, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), target)
    fork_ranks.install()
    if prepare:
        prepare()
    try:
        main(arguments, prog_name="bench")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
