"""Files and folders, local or remote, for data and checkpoints alike. fsspec is imported only on demand."""

import contextlib
import io
import logging
import os
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from megatrain.config.checkpoint import refuse_credentials
from megatrain.errors import REDACTED, UserError, one_line, without_secrets

T = TypeVar("T")

CHUNK_BYTES = 16 << 20
RETRY_DELAYS_S = (0.25, 1, 2, 4, 8, 15, 30, 60)
STALL_S = 20.0
"""A wait for data is reported after this long."""
SILENCE_S = 60.0
"""A request is made again after this long without a byte."""
_LONGEST_ASKED_WAIT_S = 900
_MOST_BYTES_WITHOUT_RANGES = 256 << 20

_log = logging.getLogger(__name__)
pending_reads: dict[int, str] = {}
"""What each thread that waits for a remote request is reading."""


def shown_path(path: str) -> str:
    """A path for messages, without the password or signature that a URL may carry."""
    path = without_secrets(path).replace(f"://{REDACTED}@", "://")
    return one_line(path.partition("?")[0] if path.startswith(("http://", "https://")) else path)


def describe(error: BaseException) -> str:
    return one_line(without_secrets(f"{type(error).__name__}: {error}")[:500])


@contextlib.contextmanager
def storage_errors(action: str, advice: str = "") -> Iterator[None]:
    """Turn what storage raises into a message. Object stores' clients have no common exception class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"can't {action}: {describe(error)}{advice and f'. {advice}'}") from None


def open_file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    import fsspec

    if re.search(rf"[/=?&]{REDACTED}(@|&|$)", url):
        raise UserError(f"{url}: a run stores no password or signature, so give the whole URL again")
    with storage_errors(f"open {shown_path(url)}"):
        if url.startswith(("http://", "https://")):
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
            configured = fsspec.config.conf.get(url.partition(":")[0], {}).get("client_kwargs", {})
            return fsspec.core.url_to_fs(url, client_kwargs={"timeout": timeout} | configured)
        return fsspec.core.url_to_fs(url)


def with_retries(action: Callable[[], T], name: str, retries: int | None = None) -> T:
    """Run a remote request, with longer and longer waits after failures that may pass."""
    try:
        return retried(action, name, lambda error: not _is_permanent(error), retries)
    except UserError:
        raise
    except Exception as error:  # each file system raises its own client's errors
        cause = describe(error.__cause__ or error)
        raise UserError(f"can't read {name}: {cause}. Check the address and your access.") from None


def retried(
    action: Callable[[], T], name: str, may_pass: Callable[[BaseException], bool], retries: int | None = None
) -> T:
    def wait_s(state: Any) -> float:
        # Spread out, or all ranks would be refused again together.
        asked_s = _asked_wait_s(state.outcome.exception()) * random.SystemRandom().uniform(1, 1.2)
        return max(RETRY_DELAYS_S[min(state.attempt_number, len(RETRY_DELAYS_S)) - 1], asked_s)

    def is_over(state: Any) -> bool:
        is_told_to_wait = _reply(state.outcome.exception())[0] == 429
        return state.attempt_number > len(RETRY_DELAYS_S[: None if is_told_to_wait else retries])

    def warn(state: Any) -> None:
        cause = describe(state.outcome.exception())
        _log.warning("reading %s failed (%s); trying again in %.3g s", name, cause, state.next_action.sleep)

    retry = tenacity.retry_if_exception(may_pass)
    with _pending(name):
        return tenacity.Retrying(retry=retry, wait=wait_s, stop=is_over, before_sleep=warn, reraise=True)(
            action
        )


@contextlib.contextmanager
def _pending(name: str) -> Iterator[None]:
    thread = threading.current_thread()
    notice = threading.Timer(STALL_S, _log.warning, ("Waiting for %s, for %g s so far", name, STALL_S))
    if thread is threading.main_thread():  # The loop speaks for the threads that make batches.
        notice.start()
    pending_reads[id(thread)] = name
    try:
        yield
    finally:
        notice.cancel()
        pending_reads.pop(id(thread), None)


def _reply(error: BaseException | None) -> tuple[int, Any]:
    """The status and headers of the HTTP reply behind an error, however it is wrapped. 0 if there is none."""
    while error is not None:
        reply: Any = error if getattr(error, "response", None) is None else error.response  # type: ignore[attr-defined]
        if isinstance(status := getattr(reply, "status", None) or getattr(reply, "status_code", None), int):
            return status, getattr(reply, "headers", None) or {}
        error = error.__cause__ or error.__context__
    return 0, {}


def is_busy(error: BaseException) -> bool:
    return _reply(error)[0] in (408, 429, 500, 502, 503, 504)


def _asked_wait_s(error: BaseException) -> float:
    status, headers = _reply(error)
    asked = headers.get("Retry-After", "")
    if not asked and status == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))):
        asked = reset[1]
    try:
        seconds = int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
    except ValueError:
        return 0
    return min(seconds, _LONGEST_ASKED_WAIT_S)


def _is_permanent(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        return _is_permanent(error.__cause__)  # fsspec reports any failed HTTP look-up as a missing file
    if (status := _reply(error)[0]) in (408, 429):
        return False
    lasting = isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError | UserError)
    return 400 <= status < 500 or lasting or not isinstance(error, Exception)  # such as Ctrl-C


@dataclass
class File:
    """No handle stays open, so any number of files can be read at once."""

    path: str
    size: int
    label: str
    """The name within its source, which stays the same when the source is moved."""
    remote: Any = None
    """The fsspec file system, unless the file is local."""
    content: bytes | None = field(default=None, repr=False)
    """The whole file, where its server can't send a part."""
    samples: dict[tuple[int, int], str] = field(default_factory=dict, repr=False)
    """The digests taken of it so far."""
    version: str | None = None
    """The time of its last write, or its ETag."""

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


@dataclass(frozen=True)
class Folder:
    """Names are taken literally: none of fsspec's calls that expand wildcards is used."""

    fs: Any
    inner: str
    path: str
    """The folder as the user would write it."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        path = os.fspath(location).removeprefix("file://")
        if "://" not in path:
            path = os.path.normpath(os.path.expanduser(path))
            return cls(open_file_system("/")[0], os.path.abspath(path), path)
        refuse_credentials(path)
        fs, inner = open_file_system(path)
        return cls(fs, inner.rstrip("/"), path.rstrip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, inner=self._of(name), path=f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        from fsspec.implementations.local import LocalFileSystem

        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.inner)

    def names(self) -> list[str]:
        self.fs.invalidate_cache()
        try:
            if self.is_local:
                return sorted(os.listdir(self.inner))
            found = [path.rstrip("/") for path in self.fs.ls(self.inner, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({path.rpartition("/")[2] for path in found if path != self.inner})

    def sizes(self) -> dict[str, int]:
        """The length of every file at any depth."""
        self.fs.invalidate_cache()
        found = self.fs.find(self.inner, detail=True)
        return {path[len(self.inner) + 1 :]: info["size"] for path, info in found.items()}

    def read(self, name: str) -> bytes | None:
        try:
            return self.fs.cat_file(self._of(name))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        """Fill `buffer` from byte `start` of a file, and return how many bytes there were."""
        if self.is_local:
            with open(self._of(name), "rb") as file:
                file.seek(start)
                return file.readinto(buffer)
        data = self.fs.cat_file(self._of(name), start=start, end=start + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a file and see it onto the disk."""
        if self.is_local:
            os.makedirs(os.path.dirname(self._of(name)), exist_ok=True)
        with open(self._of(name), "wb") if self.is_local else self.fs.open(self._of(name), "wb") as file:
            for chunk in chunks:
                file.write(chunk)
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def publish(self, name: str, data: bytes) -> None:
        """Write a small file so that readers see all of it or none."""
        if not self.is_local:
            self.fs.pipe_file(self._of(name), data)
            return
        aside = f".{name}.{secrets.token_hex(4)}.tmp"
        try:
            self.write(aside, [data])
            os.replace(self._of(aside), self._of(name))
        finally:
            self.remove_file(aside)

    def sync(self) -> None:
        """See the folder's entries onto the disk, where the file system can."""
        if self.is_local:
            with contextlib.suppress(OSError):
                descriptor = os.open(self.inner, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def copy_file(self, name: str, target: "Folder") -> None:
        if self.is_local:
            with open(self._of(name), "rb") as file:
                target.write(name, iter(lambda: file.read(CHUNK_BYTES), b""))
        else:
            self.fs.cp_file(self._of(name), target._of(name))

    def rename_file(self, name: str, new_name: str) -> None:
        if self.is_local:
            os.rename(self._of(name), self._of(new_name))
        else:
            self.fs.cp_file(self._of(name), self._of(new_name))
            self.remove_file(name)

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.fs.rm_file(self._of(name))

    def _of(self, name: str) -> str:
        return f"{self.inner}/{name}"
