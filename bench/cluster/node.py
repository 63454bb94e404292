"""This process's place among the hosts, and how the hosts connect to each other."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import psutil

from bench import units
from bench.checksums import content_key
from bench.cluster import secret
from bench.cluster.connection import MESSAGE_BYTES, Connection, ConnectionLost
from bench.cluster.messages import Challenge, Exit, Hello, Welcome
from bench.errors import BenchError, ExperimentError, suggest

_GREETING_SECONDS = 20.0
_GREETING_BYTES = 4096
_SECRET_SECONDS = 300
"""A secret's file is valid for this much longer than the hosts may take to join."""
_REFUSING_SECONDS = 3.0
"""A host 0 without a secret stays this long after the first caller, to tell the others too."""


@dataclass(frozen=True)
class Node:
    rank: int = 0
    nodes: int = 1
    address: str = "localhost"
    """The address of host 0, where the coordinator runs."""
    port: int = 0
    interface: str | None = None
    join_seconds: float = 0
    folder: Path = Path()
    """Where the results go. Hosts that share it pass their secrets through it."""

    def __post_init__(self) -> None:
        is_local = self.address == "localhost" or self.address.startswith("127.")
        if self.nodes > 1 and not is_local and self._named_interface() == "lo":
            source = "--interface " if self.interface else "GLOO_SOCKET_IFNAME="
            raise BenchError(
                f"{source}lo would keep the gradients on each host, where the others cannot reach "
                "them. Leave it out, or name the network's interface."
            )

    def accept_agents(self, say: Callable[[str], None]) -> list[Connection]:
        """On host 0, waits until every other host has connected. Strangers are turned away."""
        deadline, agents = time.monotonic() + self.join_seconds, dict[int, Connection]()
        unproved_at: list[float] = []
        with self.listener() as listener:
            listener.settimeout(0.05)
            while absent := sorted(set(range(1, self.nodes)) - agents.keys()):
                waited = time.monotonic() - unproved_at[0] if unproved_at else 0
                if waited > _REFUSING_SECONDS and not agents and not self._secrets():
                    raise BenchError(secret.UNSHARED)
                if time.monotonic() > deadline:
                    raise self.absence(f"host {', '.join(map(str, absent))}")
                with suppress(OSError):
                    # Each has a thread, so that one that stays silent holds up no other.
                    caller = Connection(listener.accept()[0], "", _GREETING_BYTES)
                    arguments = (caller, agents, unproved_at, say)
                    Thread(target=self._admit, args=arguments, daemon=True).start()
        return [agents[rank] for rank in sorted(agents)]

    def _admit(
        self,
        caller: Connection,
        agents: dict[int, Connection],
        unproved_at: list[float],
        say: Callable[[str], None],
    ) -> None:
        """Adds the caller to `agents`, or the time to `unproved_at` if no secret is known here."""
        with suppress(ConnectionLost):
            caller.send(challenge := Challenge(secrets.token_hex(16)))
            if isinstance(hello := caller.next(_GREETING_SECONDS), Hello):
                known, refusal = self._secrets(), secret.DIFFERENT
                expected = hello.nodes == self.nodes and hello.node in range(1, self.nodes)
                key = known.get(hello.node, "") if expected else ""
                if not expected or hello.node in agents:
                    refusal = "Host 0 expects another --nnodes or --node-rank."
                elif not known:
                    refusal = secret.UNSHARED
                    unproved_at.append(time.monotonic())
                elif secret.is_proved(key, "agent", challenge.text, hello.proof):
                    caller.name = f"host {hello.node} ({hello.name!s:.64})"
                    caller.limit = MESSAGE_BYTES
                    caller.send(Welcome(secret.proof(key, "coordinator", str(hello.challenge))))
                    if agents.setdefault(hello.node, caller) is caller:
                        return
                say(f"{hello.name!r:.64} tried to join, and was told: {refusal}")
                caller.send(Exit(2, refusal))
        caller.socket.close()

    def connect(self) -> Connection:
        """On any other host, reaches the coordinator."""
        deadline = time.monotonic() + self.join_seconds
        with self.offering_a_secret() as key:
            while time.monotonic() < deadline:
                with suppress(OSError, ConnectionLost):
                    opened = socket.create_connection((self._resolved(), self.port), 5)
                    if self._introduce(coordinator := Connection(opened, "host 0"), key):
                        return coordinator
                    opened.close()
                time.sleep(0.2)
        raise self.absence("host 0")

    def _introduce(self, coordinator: Connection, key: str) -> bool:
        if not isinstance(theirs := coordinator.next(_GREETING_SECONDS), Challenge):
            return False
        ours, proof = secrets.token_hex(16), secret.proof(key, "agent", theirs.text)
        coordinator.send(Hello(self.rank, self.nodes, socket.gethostname(), ours, proof))
        if isinstance(answer := coordinator.next(_GREETING_SECONDS), Exit):
            raise BenchError(answer.text)
        if not isinstance(answer, Welcome):
            return False
        if not secret.is_proved(key, "coordinator", ours, answer.proof):
            raise BenchError(secret.DIFFERENT)
        return True

    def offering_a_secret(self) -> AbstractContextManager[str]:
        return secret.offered(self._secret_file(self.rank), self.join_seconds + _SECRET_SECONDS)

    def _secrets(self) -> dict[int, str]:
        """Returns the secret of each other host for which one is known here."""
        given, seconds = os.environ.get(secret.VARIABLE), self.join_seconds + _SECRET_SECONDS
        found = {
            n: given or secret.read(self._secret_file(n), seconds) for n in range(1, self.nodes)
        }
        return {rank: key for rank, key in found.items() if key}

    def _secret_file(self, rank: int) -> Path:
        return self.folder / f".host-secret-{content_key(self.address, self.port, rank)}"

    def _named_interface(self) -> str:
        return self.interface or os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]

    def absence(self, who: str) -> ExperimentError:
        return ExperimentError(
            f"No word from {who} within {units.duration(self.join_seconds)}. Start the same "
            f"command on all {self.nodes} hosts, see that they can reach {self.address}, or raise "
            "--join-timeout."
        )

    def interface_of(self, connection: Connection) -> str:
        """Returns the interface that was given, or else the one over which the hosts met."""
        interfaces = psutil.net_if_addrs()
        if not (name := self._named_interface()):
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

    def listener(self) -> socket.socket:
        address = self._resolved()
        if ipaddress.ip_address(address).is_loopback and self.address not in (address, "localhost"):
            address = ""  # Debian gives a host's own name 127.0.1.1, where no other host can come
        if address not in (each.address for own in psutil.net_if_addrs().values() for each in own):
            # A Kubernetes Service or NAT forwards the address to this host.
            address = address if address.startswith("127.") else ""
        try:
            return socket.create_server((address, self.port))
        except OSError as error:
            raise BenchError(
                f"Host 0 cannot listen on {self.address}, port {self.port}: "
                f"{os.strerror(error.errno or 0)}. Check --master-addr, or set --master-port."
            ) from None
