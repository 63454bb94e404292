"""The connection between two hosts' benches, with a real process at its other end."""

import signal
import socket
import sys
import time
from contextlib import contextmanager

import pytest

from bench.cluster import connection as lines
from bench.cluster.connection import Connection, ConnectionLost
from bench.wire.messages import Idle, Proceed, Train
from tests.cluster.machines import daemon

BEAT_SECONDS, FROZEN_SECONDS = 0.05, 1.5
PEER = f"""
import socket, sys, time
from bench.cluster import connection as lines
from bench.wire.messages import Idle, Proceed
lines._BEAT_SECONDS = {BEAT_SECONDS}
line = lines.Connection(socket.create_connection(("127.0.0.1", int(sys.argv[1]))), "test")
line.send(Idle())
time.sleep(line.next(None).steps / 100)
line.send_last(Proceed())
"""


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    monkeypatch.setattr(lines, "_BEAT_SECONDS", BEAT_SECONDS)
    monkeypatch.setattr(lines, "FROZEN_SECONDS", FROZEN_SECONDS)


@contextmanager
def peer():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        daemon([sys.executable, "-c", PEER, str(server.getsockname()[1])]) as process,
        server.accept()[0] as connection,
    ):
        line = Connection(connection, "host 0")
        assert line.next(None) == Idle()
        yield line, process


def test_a_frozen_bench_is_given_up():
    with peer() as (line, process):
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(
            ConnectionLost, match=r"host 0 is lost: its bench has been frozen for 1\.5 s"
        ):
            line.next(60)


def test_a_busy_bench_is_waited_for():
    with peer() as (line, _):
        assert line.next(4 * BEAT_SECONDS) is None  # beats are no messages, and prolong no wait
        line.send(Train(round(150 * FROZEN_SECONDS)))
        assert line.next(None) == Proceed()


def test_a_last_message_waits_for_a_bench_that_was_busy():
    with peer() as (line, process):
        line.send(Train(0))
        process.wait(60)
        time.sleep(4 * BEAT_SECONDS)
        line.send(Idle())
        assert line.next(None) == Proceed()


def test_a_last_message_to_a_bench_that_has_gone_is_no_error():
    with peer() as (line, process):
        process.kill()
        process.wait()
        line.send_last(Proceed())
        with pytest.raises(ConnectionLost):
            line.next(60)
