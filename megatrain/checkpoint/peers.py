"""A run's hosts, and reading snapshots out of each other's memory: over TCP, apart from the collectives."""

import hmac
import json
import os
import secrets
import socket
import socketserver
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from megatrain.checkpoint import shared_memory
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.launcher import own_address
from megatrain.io.storage import storage_errors

_SILENCE_S = 600
_CHUNK_BYTES = 1 << 20
_MOST_REQUEST_BYTES = 8192


class Hosts:
    def __init__(self, ranks: Ranks, prefix: str) -> None:
        """Collective. `prefix` starts the names of the run's folders in /dev/shm."""
        seen: Counter[str] = Counter()
        hosts = defaultdict(list)
        own = [socket.gethostname(), os.environ.get("LOCAL_RANK", str(ranks.rank))]
        for rank, (name, local_rank) in enumerate(ranks.gather(own)):
            seen[name] += local_rank == "0"  # That tells hosts of one name apart.
            hosts[name, seen[name]].append(rank)
        self.all: list[list[int]] = list(hosts.values())
        """Each host's ranks."""
        self.own = next(host for host in self.all if ranks.rank in host)
        self.before = self.all[self.all.index(self.own) - 1] if len(self.all) > 1 else []
        """The ranks whose snapshots this host copies."""
        self.is_written = threading.Event()
        """Other hosts' requests wait for it."""
        self.is_written.set()
        self._ranks, self._prefix = ranks, prefix
        self._server: _Server | None = None
        self._peers: list[Peer] = []

    def connect(self) -> None:
        """Collective. From now on each rank can read the other hosts' snapshots."""
        if self.before and not self._peers:
            with self._ranks.together(), storage_errors("serve snapshots to the other hosts"):
                self._server = _Server(self._prefix, self.is_written)
            self._peers = [Peer(*each) for each in self._ranks.gather(self._server.peer)]

    def read(self, rank: int, path: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes of a file, by its path in the /dev/shm of that rank's host."""
        if rank not in self.own:
            yield from self._peers[rank].read(path, start, end)
            return
        with (shared_memory.ROOT / path).open("rb") as file:
            file.seek(start)
            yield file.read(-1 if end is None else end - start)

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()


class Peer(NamedTuple):
    """A rank's server. Its secret travels only among the run's ranks."""

    host: str
    port: int
    secret: str

    def read(self, path: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        with (
            socket.create_connection((self.host, self.port), _SILENCE_S) as connection,
            connection.makefile("rb") as answer,
        ):
            connection.sendall(json.dumps([self.secret, path, start, end]).encode() + b"\n")
            if len(header := answer.read(8)) < 8:
                raise FileNotFoundError(f"{self.host} doesn't have {path}")
            left = int.from_bytes(header)
            while left:
                if not (chunk := answer.read(min(left, _CHUNK_BYTES))):
                    raise ConnectionError(f"{self.host} sent only a part of {path}")
                left -= len(chunk)
                yield chunk


class _Server(socketserver.ThreadingTCPServer):
    """It gives the files of one run's snapshots to whoever has its secret, and takes nothing."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, prefix: str, is_written: threading.Event) -> None:
        self.prefix, self.is_written = prefix, is_written
        self.address_family, host = own_address()
        super().__init__((host, 0), _Request)
        self.peer = Peer(host, self.server_address[1], secrets.token_hex(16))
        threading.Thread(target=self.serve_forever, args=(0.1,), name="snapshot-server", daemon=True).start()


class _Request(socketserver.StreamRequestHandler):
    server: _Server
    timeout = _SILENCE_S
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, ValueError, TypeError, RecursionError):  # A refusal is an empty answer.
            secret, path, start, end = json.loads(self.rfile.readline(_MOST_REQUEST_BYTES))
            if not hmac.compare_digest(secret, self.server.peer.secret):
                return
            if ".." in PurePosixPath(path).parts or not path.startswith(self.server.prefix):
                return
            self.server.is_written.wait()
            with (shared_memory.ROOT / path).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                count = max(0, min(size, size if end is None else end) - start)
                self.connection.sendall(count.to_bytes(8))
                if count:
                    self.connection.sendfile(file, start, count)
