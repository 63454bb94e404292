"""Where a rank sits among its peers, and how they find each other."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    meeting_dir: Path
    """An empty folder that all ranks of this launch see, for the stack's rendezvous."""
    timeout_seconds: int
    """What the stack's own timeouts must allow, lockstep pauses included."""
    interface: str = "lo"
    address: str = "127.0.0.1"


def host_horovod(place: Place) -> None:
    """Do for this rank what `horovodrun` would, but listen on `place.address` only.

    Without these variables every rank would train alone and exit 0.
    """
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    port_file = place.meeting_dir / "horovod-port"
    if place.rank == 0:
        server = RendezvousHTTPServer((place.address, 0), RendezvousHandler, False)
        # With no poll interval the thread sleeps for good once the ranks have met.
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        draft = port_file.with_suffix(".draft")
        draft.write_text(str(server.server_port))
        draft.rename(port_file)
    while not port_file.exists():
        time.sleep(0.02)
    settings = {
        "RANK": place.rank,
        "SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_SIZE": place.size,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "HOSTNAME": "localhost",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": place.interface,
        "GLOO_RENDEZVOUS_ADDR": place.address,
        "GLOO_RENDEZVOUS_PORT": port_file.read_text(),
        "GLOO_TIMEOUT_SECONDS": place.timeout_seconds,
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
    os.environ["NCCL_SOCKET_IFNAME"] = place.interface
