"""A rank need not be a child of bench: under a user's launcher it is a grandchild."""

import os
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from bench.launch.local_ranks import LocalRanks, RankFailed
from bench.launch.process import Descendant
from bench.wire.messages import Train

RANK = """
import os, sys
from bench.wire.channel import Channel
print(os.getpid(), flush=True)
channel, problem = Channel(int(sys.argv[1])), None
while True:
    problem = repr(channel.wait(problem))
"""


def test_a_grandchild_is_paced_stopped_and_seen_to_die(tmp_path):
    def hear():
        ranks.receive(select.select(ranks.sockets, [], [], 60)[0])

    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/rank-0.log").touch()
    ranks, (ours, theirs) = LocalRanks(tmp_path), socket.socketpair()
    # The second command keeps the shell from becoming the rank, and the shell's end is closed.
    script = f'"$@" & exec {theirs.fileno()}>&-; wait'
    command = ["bash", "-c", script, "-", sys.executable, "-c", RANK, str(theirs.fileno())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[theirs.fileno()]) as launcher:
        theirs.close()
        rank = psutil.Process(int(launcher.stdout.readline()))
        ranks.attach(0, Descendant(rank.pid), ours)
        try:
            assert rank.ppid() != os.getpid()
            hear()
            ranks.stop()
            assert rank.status() == psutil.STATUS_STOPPED
            ranks.resume()
            ranks.send(Train(3))
            hear()
            assert (ranks.busy, ranks.problem) == (False, "Train(steps=3)")
            rank.send_signal(signal.SIGKILL)
            with pytest.raises(RankFailed, match="rank 0 ended"):
                hear()
        finally:
            ranks.close()
