"""The watchdog's own connections, from each rank to its neighbours in the tree of ranks.

They depend on neither the store nor a process group, which may be stuck or gone. They are plain TCP because
the kernel answers for a process that is only busy, so a host that is gone can be told from it in seconds.
"""

import json
import secrets
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.launcher import own_address
from megatrain.distributed.tree import children_of, parent_of
from megatrain.errors import UserError
from megatrain.monitor.liveness import close_in_forks

LOST_S = 12.0
"""A host is lost once it has acknowledged nothing for so long."""
_CONNECT_S = 60.0
_GREETING_BYTES = 32

Message = dict[str, Any]


@dataclass
class _Link:
    connection: socket.socket
    incoming: bytes = b""
    outgoing: bytearray = field(default_factory=bytearray)
    error: OSError | None = None


class Links:
    """After the constructor, nothing here waits."""

    def __init__(self, world: Ranks) -> None:
        """Collective."""
        self.hosts, self._links = [socket.gethostname()], dict[int, _Link]()
        if world.size == 1:
            return
        token, (family, host) = world.broadcast(secrets.token_hex(12)), own_address()
        with socket.create_server((host, 0), family=family) as listener:
            self.hosts, addresses = zip(*world.gather([*self.hosts, listener.getsockname()[:2]]), strict=True)  # type: ignore[assignment]
            with world.together():
                if world.rank:
                    self._connect(world.rank, addresses[parent_of(world.rank)], token)
            listener.settimeout(_CONNECT_S)
            while not self._links.keys() >= set(children_of(world.rank, world.size)):
                self._accept(listener.accept()[0], token)

    @property
    def neighbours(self) -> list[int]:
        return list(self._links)

    def send(self, message: Message, ranks: Iterable[int]) -> None:
        line = json.dumps(message).encode() + b"\n"
        for rank in self._links.keys() & ranks:
            self._links[rank].outgoing += line
            _flush(self._links[rank])

    def receive(self) -> Iterator[tuple[int, Message]]:
        """What has arrived, and from whom. A link's last message says why it has `closed`."""
        for rank, link in list(self._links.items()):
            _flush(link)
            is_open = _fill(link)
            *lines, link.incoming = link.incoming.split(b"\n")
            yield from ((rank, json.loads(line)) for line in lines)
            if not is_open:
                self._links.pop(rank).connection.close()
                has_died = link.error is None or isinstance(link.error, ConnectionError)
                yield rank, {"closed": "has died" if has_died else "is cut off, or its host is down"}

    def close(self) -> None:
        while self._links:
            _fill(link := self._links.popitem()[1])  # Closing on unread data would reset the connection.
            link.connection.close()

    def _connect(self, rank: int, address: tuple[str, int], token: str) -> None:
        try:
            connection = socket.create_connection((address[0], address[1]), _CONNECT_S)
            connection.sendall(f"{token}{rank:08d}".encode())
        except OSError as error:
            raise UserError(
                f"rank {rank} can't reach {self.hosts[parent_of(rank)]} at {address[0]} ({error}); set "
                "GLOO_SOCKET_IFNAME to the interface that joins the hosts"
            ) from None
        self._add(parent_of(rank), connection)

    def _accept(self, connection: socket.socket, token: str) -> None:
        greeting = b""
        with suppress(OSError):
            connection.settimeout(LOST_S)
            greeting = connection.recv(_GREETING_BYTES)
        if greeting.startswith(token.encode()):
            self._add(int(greeting[len(token) :]), connection)
        else:
            connection.close()

    def _add(self, rank: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(LOST_S * 1000))
        close_in_forks(connection)
        self._links[rank] = _Link(connection)


def _flush(link: _Link) -> None:
    try:
        while link.outgoing:
            del link.outgoing[: link.connection.send(link.outgoing, socket.MSG_NOSIGNAL)]
    except BlockingIOError:
        pass
    except OSError as error:  # What the neighbour said before it went can still be read.
        link.error = link.error or error


def _fill(link: _Link) -> bool:
    """Read what there is, and say whether more may come."""
    try:
        while data := link.connection.recv(2**20):
            link.incoming += data
    except BlockingIOError:
        return link.error is None
    except OSError as error:
        link.error = link.error or error
    return False
