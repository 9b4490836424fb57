"""Hosts on one machine: network namespaces on a switch, each with a name and a /dev/shm of its own.

It needs root and `ip`. Nothing is changed outside the namespaces that it makes.
"""

import ctypes
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

_NEW_MOUNTS, _NEW_HOST_NAME = 0x20000, 0x4000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000


class Host(NamedTuple):
    name: str
    address: str

    def enter(self, memory: Path | None = None) -> None:
        """Move this process there. `memory` is the folder that becomes its /dev/shm."""
        libc = ctypes.CDLL(None, use_errno=True)

        def call(function: str, *arguments: object) -> None:
            if getattr(libc, function)(*arguments):
                raise OSError(ctypes.get_errno(), f"{function} failed for {self.name}")

        with open(f"/run/netns/{self.name}") as namespace:
            call("setns", namespace.fileno(), 0)
        call("unshare", _NEW_MOUNTS | _NEW_HOST_NAME)
        socket.sethostname(self.name)
        if memory:
            call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None)
            call("mount", bytes(memory), b"/dev/shm", None, ctypes.c_ulong(_BIND), None)
        os.environ["GLOO_SOCKET_IFNAME"] = "cable"

    def plug(self, is_in: bool) -> None:
        """As in a power cut, the others get no word of a cable that is pulled."""
        _ip(f"-n {self.name} link set cable {'up' if is_in else 'down'}")


@contextmanager
def network(count: int) -> Iterator[list[Host]]:
    token = secrets.token_hex(4)
    switch = f"megatrain-{token}"
    hosts = [Host(f"megatrain-{token}-{number}", f"10.99.0.{number + 1}") for number in range(count)]
    with ExitStack() as stack:
        for name in (switch, *(host.name for host in hosts)):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add name ports up type bridge")
        for number, (name, address) in enumerate(hosts):
            _ip(f"-n {switch} link add name port{number} up master ports type veth peer cable netns {name}")
            _ip(f"-n {name} address add {address}/24 dev cable")
            for device in ("lo", "cable"):
                _ip(f"-n {name} link set {device} up")
        yield hosts


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)
