"""Which of the hosts this bench is, and how they meet."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from bench import units
from bench.cluster.connection import Connection, ConnectionLost
from bench.errors import BenchError, ExperimentError, suggest

_GREETING_SECONDS = 5.0


@dataclass(frozen=True)
class Node:
    node: int
    nodes: int
    address: str
    """Of node 0, which leads."""
    port: int
    interface: str | None
    join_seconds: float

    def gather(self) -> list[Connection]:
        """On node 0: wait for the others."""
        deadline, lines = time.monotonic() + self.join_seconds, dict[int, Connection]()
        with self._listener() as listener:
            while absent := sorted(set(range(1, self.nodes)) - lines.keys()):
                listener.settimeout(max(deadline - time.monotonic(), 0.01))
                try:
                    line = Connection(listener.accept()[0], "")
                except TimeoutError:
                    raise self.absence(f"host {', '.join(map(str, absent))}") from None
                with suppress(ConnectionLost):
                    hello = line.next(_GREETING_SECONDS) or {}
                    if hello.get("node") in absent and hello.get("nodes") == self.nodes:
                        line.name = f"host {hello['node']} ({hello.get('name')})"
                        lines[hello["node"]] = line
                        continue
                    line.send("end", code=2, text="Host 0 expects another --nnodes or --node-rank.")
                line.socket.close()
        return [lines[node] for node in sorted(lines)]

    def report(self) -> Connection:
        """On the others: reach node 0."""
        deadline = time.monotonic() + self.join_seconds
        while time.monotonic() < deadline:
            with suppress(OSError, ConnectionLost):
                line = Connection(
                    socket.create_connection((self._resolved(), self.port), 5), "host 0"
                )
                line.send("hello", node=self.node, nodes=self.nodes, name=socket.gethostname())
                return line
            time.sleep(0.2)
        raise self.absence("host 0")

    def absence(self, who: str) -> ExperimentError:
        return ExperimentError(
            f"No word from {who} within {units.duration(self.join_seconds)}. Start the same "
            f"command on all {self.nodes} hosts, see that they can reach {self.address}, or raise "
            "--join-timeout."
        )

    def interface_of(self, line: Connection) -> str:
        """The one that is given, or else the one by which the hosts have met."""
        interfaces = psutil.net_if_addrs()
        inherited = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        if not (name := self.interface or inherited):
            own = line.socket.getsockname()[0]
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
