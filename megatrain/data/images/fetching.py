"""Reads the file that a record names, if a record may name it.

Records are often a stranger's. One from a remote source reads no local file, and none makes us connect to an
address outside the public internet, unless `images.allow_from` lists it.
"""

import ipaddress
import os
import posixpath
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from megatrain.data.formats.part import MAX_RECORD_BYTES
from megatrain.errors import UserError
from megatrain.io.storage import SILENCE_S, open_file_system, shown_path, with_retries

_WEB = ("http://", "https://")
# In these URLs a record picks a bucket, and never the server. fsspec's others reach any host or file.
_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://", "hf://", "memory://")
_ARCHIVES = ("zip://", "tar://")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_RETRIES = 3


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        inside = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inside is None and (ip.is_site_local or ip.is_reserved):
            return False
        ip = inside or ip
    return ip.is_global and not ip.is_multicast


class Fetcher:
    """Several threads may share one."""

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        """`allowed` has folders, host names, addresses and networks."""
        folders = [each for each in allowed if each.startswith(("/", "~", "."))]
        self._folders = [os.path.join(os.path.realpath(os.path.expanduser(each)), "") for each in folders]
        self._hosts = [each for each in allowed if each not in folders]

    def read(self, source: str, folder: str) -> bytes:
        """`folder` is that of the record's file: a URL if the record is remote."""
        folder, source = folder.removeprefix("file://"), source.removeprefix("file://")
        is_remote = "://" in folder + "//"  # The folder of a URL without a path is `https:`.
        is_relative = "://" not in source and not source.startswith(("/", "~"))
        place = posixpath.join(folder, source) if is_relative else source
        if "://" not in place:
            return self._read_file(os.path.expanduser(place), is_remote)
        # The user has named the server of the data, and so what lies in the data's folder.
        # A URL's parser drops tabs and line ends, which could join two dots.
        is_beside = is_relative and not re.search(r"::|\.\s*\.", unquote(source))
        if place.startswith(_WEB):
            return with_retries(lambda: self._download(place, is_beside), shown_path(place), _RETRIES)
        *archives, store = place.split("::")
        is_stored = store.startswith(_STORES) or not (is_remote or "://" in store.removeprefix("file://"))
        if not (is_beside or (is_stored and all(each.startswith(_ARCHIVES) for each in archives))):
            raise UserError(f"a record may name only URLs that start with {', '.join(_WEB + _STORES)}")
        return with_retries(lambda: _read_stored(place), shown_path(place), _RETRIES)

    def allows(self, address: str) -> bool:
        return is_public(address) or any(_covers(host, address) for host in self._hosts)

    def _read_file(self, path: str, is_remote: bool) -> bytes:
        if is_remote and not os.path.realpath(path).startswith(tuple(self._folders)):
            raise UserError(
                "a record of a remote source reads no local file; list its folder in images.allow_from"
            )
        if not os.path.isfile(path):
            raise UserError("there is no such file")
        _check_size(os.path.getsize(path))
        with open(path, "rb") as file:
            return file.read(MAX_RECORD_BYTES)

    def _download(self, url: str, is_beside: bool) -> bytes:
        from fsspec.asyn import get_loop, sync

        return sync(get_loop(), self._get, url, is_beside)

    async def _get(self, url: str, is_beside: bool) -> bytes:
        for hop in range(_MOST_REDIRECTS):
            system = open_file_system(url)[0] if is_beside and not hop else self._guarded_web
            session = await system.set_session()
            async with session.get(url, allow_redirects=False, raise_for_status=True) as reply:
                if reply.status in _REDIRECTS:
                    url = urljoin(url, reply.headers.get("Location", ""))
                    if not url.startswith(_WEB):
                        raise UserError("it redirects to something other than a web address")
                    continue
                _check_size(reply.content_length or 0)
                data = bytearray()
                async for chunk in reply.content.iter_any():
                    data += chunk
                    _check_size(len(data))
                return bytes(data)
        raise UserError(f"it redirects more than {_MOST_REDIRECTS} times")

    @cached_property
    def _guarded_web(self) -> Any:
        """A client without the user's fsspec settings, whose headers and proxy aren't for any host."""
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        async def client(**_: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=self._socket_for, happy_eyeballs_delay=None),
                timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S),
            )

        return HTTPFileSystem(get_client=client, skip_instance_cache=True)

    def _socket_for(self, target: Any) -> socket.socket:
        """The client asks for one with the address that it is about to connect to, after any look-up."""
        family, kind, protocol, _, (address, *_) = target
        if not self.allows(address):
            raise UserError(
                f"{address} is not a public address; if you trust it, list it in images.allow_from"
            )
        return socket.socket(family, kind, protocol)


def _covers(host: str, address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address) in ipaddress.ip_network(host, strict=False)
    with suppress(OSError, UnicodeError):
        return any(found[4][0] == address for found in socket.getaddrinfo(host, None))
    return False


def _read_stored(url: str) -> bytes:
    system, path = open_file_system(url)
    with system.open(path) as file:
        _check_size(getattr(file, "size", None) or 0)
        data = file.read(MAX_RECORD_BYTES + 1)
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise UserError(f"it is larger than {MAX_RECORD_BYTES >> 20} MB")
