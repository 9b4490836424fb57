"""A file's bytes, local or remote. No handle stays open, so any number of files can be read at once."""

import io
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from megatrain.errors import UserError, one_line

T = TypeVar("T")

RETRY_DELAYS_S = (0.25, 1, 2, 4, 8, 15, 30, 60)
_MOST_BYTES_WITHOUT_RANGES = 256 << 20

_log = logging.getLogger(__name__)


def shown_path(path: str) -> str:
    """A path for messages, without the password or signature that a URL may carry."""
    path = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", path)
    return one_line(path.partition("?")[0] if path.startswith(("http://", "https://")) else path)


def describe(error: BaseException) -> str:
    text = re.sub(r"https?://[^\s'\"]+", lambda url: shown_path(url[0]), str(error))
    return one_line(f"{type(error).__name__}: {text}"[:500])


def with_retries(action: Callable[[], T], name: str, attempts: int | None = None) -> T:
    """Runs a remote request, with longer and longer waits after failures that may pass."""
    delays = list(RETRY_DELAYS_S[:attempts])
    while True:
        try:
            return action()
        except Exception as error:  # each file system raises its own client's errors
            if not delays or _is_permanent(error):
                cause = describe(error.__cause__ or error)
                raise UserError(f"can't read {name}: {cause}. Check the address and your access.") from error
            _log.warning("reading %s failed (%s); trying again in %g s", name, describe(error), delays[0])
            time.sleep(delays.pop(0))


def _is_permanent(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        return _is_permanent(error.__cause__)  # fsspec reports any failed HTTP look-up as a missing file
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return refused or isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError)


@dataclass
class File:
    path: str
    size: int
    label: str
    """The name within its source, which stays the same when the source is moved."""
    remote: Any = None
    """The fsspec file system, unless the file is local."""
    content: bytes | None = field(default=None, repr=False)
    """The whole file, where its server can't send a part."""

    @property
    def name(self) -> str:
        return shown_path(self.remote.unstrip_protocol(self.path) if self.remote else self.path)

    def read(self, start: int, length: int) -> bytes:
        length = min(length, self.size - start)
        if length <= 0:
            return b""
        if self.remote is None:
            return self._read_local(start, length)
        if self.content is None:
            data = with_retries(lambda: self._fetch(start, length), self.name)
            if len(data) == length:
                return data
            if self.size > _MOST_BYTES_WITHOUT_RANGES:
                raise UserError(f"the server of {self.name} can't send parts of a file; download it first")
            self.content = data
        return self.content[start : start + length]

    def _read_local(self, start: int, length: int) -> bytes:
        try:
            with open(self.path, "rb") as handle:
                handle.seek(start)
                data = handle.read(length)
        except OSError as error:
            raise UserError(f"can't read {self.name}: {error.strerror}") from error
        if len(data) < length:
            raise UserError(f"{self.name} became shorter while it was being read; restore it and resume")
        return data

    def _fetch(self, start: int, length: int) -> bytes:
        data = self.remote.cat_file(self.path, start=start, end=start + length)
        if len(data) not in (length, self.size):
            raise OSError(f"got {len(data)} of {length} bytes")
        return data


class FileReader(io.RawIOBase):
    """A `File` for libraries that want a file object."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
