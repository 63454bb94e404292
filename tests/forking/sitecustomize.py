"""With this folder on PYTHONPATH, every bench that is started afresh forks its ranks."""

import sys

_MAIN = {"bench", "bench.experiment.subprocess_run"}
_AS_A_COMMAND = any(word.rpartition("/")[2] in _MAIN for word in sys.orig_argv[1:4])
_UNDER_TORCHRUN = "under_torchrun" in "".join(sys.orig_argv[2:3])

if _AS_A_COMMAND or _UNDER_TORCHRUN:
    import fork_ranks

    fork_ranks.install()
