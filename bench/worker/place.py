"""Where a rank sits among its peers, and how they find each other."""

import os
import socket
import threading
import time
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from bench.drafts import write_whole


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    meeting_dir: Path
    """An empty folder for the stack's rendezvous. Hosts share it if they share the results."""
    timeout_seconds: int
    """The stack's own timeouts must allow this long, which covers the pauses of lockstep."""
    interface: str = "lo"
    """The network interface over which this host reaches the others."""
    address: str = "127.0.0.1"
    """The address of rank 0's host."""
    port: int = 0
    """On several hosts, a free port at `address` for rank 0 to listen on."""
    hosts: int = 1
    """The number of hosts. Each has the same number of ranks, numbered host by host."""

    @property
    def local_size(self) -> int:
        return self.size // self.hosts

    @property
    def host(self) -> int:
        return self.rank // self.local_size


def join_torch(place: Place) -> None:
    """Start torch.distributed's default group, and set the variables that torchrun would."""
    variables = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "MASTER_ADDR": place.address,
        "MASTER_PORT": place.port,
        "GLOO_SOCKET_IFNAME": place.interface,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    _give_nccl_its_interface(place)
    # Older releases of torch have no other way to say it.
    warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)
    timeout = timedelta(seconds=place.timeout_seconds)
    store: dist.Store  # type: ignore[name-defined]
    if place.hosts == 1:
        store = dist.FileStore(str(place.meeting_dir / "torch"), place.size)  # type: ignore[attr-defined]
    else:
        # Left to itself, a TCPStore listens on every interface.
        first = place.rank == 0
        listener = socket.create_server((place.address, place.port)).detach() if first else None
        store = dist.TCPStore(  # type: ignore[attr-defined]
            place.address, place.port, place.size, first, timeout, master_listen_fd=listener
        )
    backend = "nccl" if place.device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout
    )


def host_horovod(place: Place) -> None:
    """Do for this rank what `horovodrun` would, but listen on `place.address` only.

    Without these variables every rank would train alone and exit 0.
    """
    settings = {
        "RANK": place.rank,
        "SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_SIZE": place.local_size,
        "CROSS_RANK": place.host,
        "CROSS_SIZE": place.hosts,
        # It only tells hosts apart. Two containers can have one real name.
        "HOSTNAME": "localhost" if place.hosts == 1 else f"host-{place.host}",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": place.interface,
        "GLOO_RENDEZVOUS_ADDR": place.address,
        "GLOO_RENDEZVOUS_PORT": _horovod_rendezvous(place),
        "GLOO_TIMEOUT_SECONDS": place.timeout_seconds,
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
    _give_nccl_its_interface(place)


def _give_nccl_its_interface(place: Place) -> None:
    # Across hosts a cluster's own choice stands. Without the = NCCL matches by prefix.
    if place.hosts == 1 or "NCCL_SOCKET_IFNAME" not in os.environ:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={place.interface}"


def _horovod_rendezvous(place: Place) -> int:
    """Returns the server's port only once it listens, since Horovod gives up after three tries."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    port_file = place.meeting_dir / "horovod-port"
    if place.rank == 0:
        server = RendezvousHTTPServer((place.address, place.port), RendezvousHandler, False)
        # With no poll interval the thread sleeps for good once the ranks have met.
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        write_whole(port_file, str(server.server_port))
    while not (_answers(place.address, place.port) if place.port else port_file.exists()):
        time.sleep(0.02)
    return place.port or int(port_file.read_text())


def _answers(address: str, port: int) -> bool:
    with socket.socket() as attempt:
        return attempt.connect_ex((address, port)) == 0
