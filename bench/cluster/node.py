"""This process's place among the hosts, and how the hosts connect to each other."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from bench import units
from bench.cluster.connection import Connection, ConnectionLost
from bench.cluster.messages import Exit, Hello
from bench.errors import BenchError, ExperimentError, suggest

_GREETING_SECONDS = 5.0


@dataclass(frozen=True)
class Node:
    rank: int = 0
    nodes: int = 1
    address: str = "localhost"
    """The address of host 0, where the coordinator runs."""
    port: int = 0
    interface: str | None = None
    join_seconds: float = 0

    def accept_agents(self) -> list[Connection]:
        """On host 0, waits until every other host has connected."""
        deadline, agents = time.monotonic() + self.join_seconds, dict[int, Connection]()
        with self._listener() as listener:
            while absent := sorted(set(range(1, self.nodes)) - agents.keys()):
                listener.settimeout(max(deadline - time.monotonic(), 0.01))
                try:
                    agent = Connection(listener.accept()[0], "")
                except TimeoutError:
                    raise self.absence(f"host {', '.join(map(str, absent))}") from None
                with suppress(ConnectionLost):
                    match agent.next(_GREETING_SECONDS):
                        case Hello(rank, self.nodes, name) if rank in absent:
                            agent.name, agents[rank] = f"host {rank} ({name})", agent
                            continue
                    agent.send(Exit(2, "Host 0 expects another --nnodes or --node-rank."))
                agent.socket.close()
        return [agents[rank] for rank in sorted(agents)]

    def connect(self) -> Connection:
        """On any other host, reaches the coordinator."""
        deadline = time.monotonic() + self.join_seconds
        while time.monotonic() < deadline:
            with suppress(OSError, ConnectionLost):
                opened = socket.create_connection((self._resolved(), self.port), 5)
                coordinator = Connection(opened, "host 0")
                coordinator.send(Hello(self.rank, self.nodes, socket.gethostname()))
                return coordinator
            time.sleep(0.2)
        raise self.absence("host 0")

    def absence(self, who: str) -> ExperimentError:
        return ExperimentError(
            f"No word from {who} within {units.duration(self.join_seconds)}. Start the same "
            f"command on all {self.nodes} hosts, see that they can reach {self.address}, or raise "
            "--join-timeout."
        )

    def interface_of(self, connection: Connection) -> str:
        """Returns the interface that was given, or else the one over which the hosts met."""
        interfaces = psutil.net_if_addrs()
        inherited = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        if not (name := self.interface or inherited):
            own = connection.socket.getsockname()[0]
            return next(
                (n for n, all_ in interfaces.items() for a in all_ if a.address == own), "lo"
            )
        if name not in interfaces:
            raise BenchError(f"This host has no interface {name!r}. {suggest(name, interfaces)}")
        if self.interface:
            os.environ.pop("NCCL_SOCKET_IFNAME", None)  # the ranks would prefer it
        return name

    def _resolved(self) -> str:
        try:
            return socket.gethostbyname(self.address)
        except (OSError, UnicodeError):
            raise BenchError(
                f"{self.address} has no IPv4 address. Give that of host 0 as --master-addr."
            ) from None

    def _listener(self) -> socket.socket:
        address = self._resolved()
        if ipaddress.ip_address(address).is_loopback and self.address not in (address, "localhost"):
            address = ""  # Debian gives a host's own name 127.0.1.1, where no other host can come
        try:
            return socket.create_server((address, self.port))
        except OSError as error:
            raise BenchError(
                f"Host 0 cannot listen on {self.address}, port {self.port}: "
                f"{os.strerror(error.errno or 0)}. Check --master-addr, or set --master-port."
            ) from None
