"""Make a bench process fork its ranks from itself, in place of starting new interpreters.

Importing torch and transformers takes most of a short launch's time. bench itself never forks a
timed rank, since an interval needs launches that share nothing, but no test relies on that. The
forks are still bench's own children, so they are paced, signalled and reaped by the usual code.
"""

import gc
import importlib
import itertools
import json
import os
import signal
import sys
import traceback

from bench.launch import fork_server, process
from bench.worker import boot

LIBRARIES = [
    "bench.worker.rank",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.bert.modeling_bert",
]


def install():
    start_afresh = process.start

    def start(command, output, *, env=None, cwd=None, pass_fds=()):
        if [*command[:2]] != [sys.executable, boot.__file__]:
            return start_afresh(command, output, env=env, cwd=cwd, pass_fds=pass_fds)
        for name in LIBRARIES:
            importlib.import_module(name)
        return _fork(command[2], output, env or {}, pass_fds)

    process.start = start
    # Probes have a fork server of their own, which would save nothing here.
    fork_server.start, fork_server.warm_up = process.start_call, lambda *_: 0.0


class _Child(process.Descendant):
    returncode = property(process.Descendant.poll)


def _fork(call, output, env, pass_fds):
    sys.stdout.flush()
    sys.stderr.flush()
    started, starting = os.pipe()
    if pid := os.fork():
        os.close(starting)
        os.read(started, 1)  # until the child has a process group of its own
        os.close(started)
        process.end_with_bench(pid)
        return _Child(pid)
    try:
        _become_a_new_process(output, env, pass_fds)
        boot.execute(json.loads(call))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # every function that bench boots ends its process itself


def _become_a_new_process(output, env, pass_fds):
    gc.freeze()  # the parent's objects must never close descriptors that have been reused
    os.setsid()
    log = output if isinstance(output, int) else output.fileno()
    for target in (1, 2):
        os.dup2(log if log >= 0 else os.open(os.devnull, os.O_WRONLY), target)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    kept = sorted({2, *pass_fds, os.sysconf("SC_OPEN_MAX")})
    for below, above in itertools.pairwise(kept):
        os.closerange(below + 1, above)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(env)
