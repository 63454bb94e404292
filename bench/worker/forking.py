"""Import the libraries once, then fork a rank for each request. See bench.launch.fork_server."""

import importlib
import json
import os
import socket
import time
import traceback
from typing import Any

from bench.worker import boot


def serve(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    for module in ("bench.worker.rank", "transformers.modeling_utils", "torch._dynamo"):
        importlib.import_module(module)
    connection.send(b"ready")
    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, 2**16, 2)
        if not request:
            os._exit(0)
        connection.send(_fork_twice(connection, json.loads(request), descriptors))
        for each in descriptors:
            os.close(each)


def _fork_twice(connection: socket.socket, call: dict[str, Any], descriptors: list[int]) -> bytes:
    """The middle process ends at once, and so bench becomes the rank's parent."""
    reading, writing = os.pipe()
    if not (middle := os.fork()):
        if not os.fork():
            connection.close()
            _become_rank(call, writing, *descriptors)
        os._exit(0)
    os.close(writing)
    os.waitpid(middle, 0)
    with os.fdopen(reading, "rb") as pipe:
        return pipe.read() or b"none"


def _become_rank(call: dict[str, Any], answer: int, log: int, channel: int) -> None:
    try:
        os.setsid()
        os.dup2(log, 1)
        os.dup2(log, 2)
        deadline = time.monotonic() + 10
        while os.getppid() != call["parent"]:
            if time.monotonic() > deadline:
                raise RuntimeError("bench did not adopt this rank")
            time.sleep(0.001)
        os.write(answer, b"%d" % os.getpid())
        os.close(answer)
        call["arguments"][2] = channel
        boot.execute(call)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
