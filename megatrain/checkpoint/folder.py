"""A folder on a file system or in object storage, with the few operations that checkpoints need."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import fsspec
from fsspec.implementations.local import LocalFileSystem

from megatrain.config.checkpoint import refuse_credentials
from megatrain.distributed.agreement import describe
from megatrain.errors import UserError

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Folder:
    """Names are taken literally: none of fsspec's calls that expand wildcards is used."""

    fs: fsspec.AbstractFileSystem
    inner: str
    path: str
    """As the user would write it."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        path = os.fspath(location).removeprefix("file://")
        if "://" not in path:
            path = os.path.normpath(os.path.expanduser(path))
            return cls(LocalFileSystem(), os.path.abspath(path), path)
        refuse_credentials(path)
        try:
            fs, inner = fsspec.core.url_to_fs(path)
        except (ImportError, ValueError) as error:
            raise UserError(f"can't open {path}: {error}") from None
        return cls(fs, inner.rstrip("/"), path.rstrip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, inner=self._of(name), path=f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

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
        except (FileNotFoundError, NotADirectoryError):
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
        self.fs.cp_file(self._of(name), target._of(name))

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.fs.rm_file(self._of(name))

    def remove(self) -> None:
        if not self.is_local:
            for name in self.sizes():
                self.remove_file(name)
            # Some stores go on listing a folder that has been emptied.
            for name in [*(f"{name}/" for name in self.names()), ""]:
                with contextlib.suppress(Exception):
                    self.remove_file(name)
        elif os.path.islink(self.inner):
            os.unlink(self.inner)
        elif os.path.exists(self.inner):
            shutil.rmtree(self.inner)

    def _of(self, name: str) -> str:
        return f"{self.inner}/{name}"


@contextlib.contextmanager
def storage_errors(action: str, advice: str = "") -> Iterator[None]:
    """Turn what storage raises into a message. Object stores' clients have no common exception class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"can't {action}: {describe(error)}{advice and f'. {advice}'}") from error
