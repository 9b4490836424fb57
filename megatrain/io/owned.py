"""Every delete and overwrite. A command removes only what it wrote, and sets aside all else in its way.

A file counts as ours in one of three ways: a run folder's record lists it unchanged (`OwnedFolder`), a
checkpoint's manifest does, or it lies in an unfinished folder that we made under a random name.
"""

import fcntl
import glob
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from megatrain.errors import UserError
from megatrain.io.storage import CHUNK_BYTES, Folder, storage_errors

logger = logging.getLogger(__name__)

RECORD = ".megatrain"
"""The folder in which a run folder lists what was written there."""

_SMALL_BYTES = 1 << 20
_MOST_CHECKSUMMED_BYTES = 256 << 20
# These make a folder look complete, so they are the first to go and the last to arrive.
_SEALS = ("config.json", "manifest.json")
# A loader would take these for part of the model that they lie beside.
_MODEL_FILE = re.compile(
    r".*\.safetensors(\.index\.json)?|\w*config\.json|chat_template\.(jinja|json)"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json"
)
_among_threads = threading.RLock()


def is_run_folder(names: Collection[str]) -> bool:
    """Whether a folder with these entries holds a run, or a run's checkpoints."""
    has_steps = "latest" in names and any(re.fullmatch(r"step_\d{6,}", name) for name in names)
    return RECORD in names or has_steps or {"status.json", "config.yaml", "train.log"} <= set(names)


def unused_path(folder: Path, pattern: str) -> Path:
    """The first free name with a number in place of `{}`."""
    paths = (folder / pattern.replace("{}", str(number)) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def move(source: Path, target: Path) -> None:
    """Rename to a free name. A relative link still leads where it did."""
    if os.path.lexists(target):
        raise FileExistsError(f"{target} is in the way of {source}")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink() and not source.readlink().is_absolute():
        target.symlink_to(os.path.relpath(source.resolve(), target.parent.resolve()))
        source.unlink()
    else:
        os.rename(source, target)


def set_aside(folder: Folder, names: Collection[str]) -> None:
    """Move files, folders or links into a new `kept_N` in the folder."""
    if not names:
        return
    taken = folder.names()
    kept = folder / next(name for number in count(1) if (name := f"kept_{number}") not in taken)
    for name in names:
        if folder.is_local:
            move(Path(folder.inner, name), Path(kept.inner, name))
        else:
            folder.copy_file(name, kept)
            folder.remove_file(name)
        logger.warning("%s/%s isn't as this run wrote it, so it is kept in %s.", folder.path, name, kept.path)


def files_in(folder: Folder) -> dict[str, int]:
    """The size of each file at any depth, leaving out links and what they lead to."""
    if not folder.is_local:
        return {name: size for name, size in folder.sizes().items() if name and not name.endswith("/")}
    walk = () if os.path.islink(folder.inner) else os.walk(folder.inner)
    paths = [Path(parent, name) for parent, _, names in walk for name in names]
    return {str(path.relative_to(folder.inner)): path.stat().st_size for path in paths if _is_file(path)}


def unchanged_files(
    folder: Folder, listed: Mapping[str, tuple[int, str]], sealed_by: str | None
) -> list[str]:
    """The files that have their listed size and SHA-256.

    A large one isn't read if it last changed before the file `sealed_by`, which was written after all.
    """
    present = files_in(folder)
    sealed_at = _time_of(folder, sealed_by, "st_mtime") if sealed_by and sealed_by in present else None

    def is_unchanged(name: str, size: int, sha256: str) -> bool:
        if present.get(name) != size:
            return False
        # Unlike the time of the last write, no tool can set this one back.
        changed_at = size > _SMALL_BYTES and sealed_at and _time_of(folder, name, "st_ctime")
        is_older = changed_at and sealed_at and changed_at < sealed_at
        return bool(is_older) or sha256_of(folder, name, size) == sha256

    return [name for name, (size, sha256) in listed.items() if is_unchanged(name, size, sha256)]


def sha256_of(folder: Folder, name: str, size: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(size, CHUNK_BYTES)))
    for start in range(0, size, CHUNK_BYTES):
        digest.update(buffer[: folder.read_into(name, start, buffer[: size - start])])
    return digest.hexdigest()


def _time_of(folder: Folder, name: str, kind: str) -> float | None:
    path = (folder / name).inner
    with suppress(NotImplementedError):
        return getattr(os.stat(path), kind) if folder.is_local else folder.fs.modified(path).timestamp()
    return None


def remove_files(folder: Folder, names: Iterable[str]) -> None:
    """Remove files that are ours, and the folders that this leaves empty."""
    parents = {PurePosixPath()}
    for name in names:
        folder.remove_file(name)
        parents.update(PurePosixPath(name).parents)
    for parent in sorted(parents, reverse=True):
        inner = folder / str(parent) if parent.name else folder
        with suppress(Exception):
            if folder.is_local:
                os.rmdir(inner.inner)
            elif not files_in(inner):  # Some stores go on listing a folder that has been emptied.
                inner.remove_file("")


def remove_matching(folder: Folder, pattern: str) -> None:
    """Remove files that have no record yet. The folder's name or `pattern` must show that they are ours."""
    remove_files(folder, [name for name in files_in(folder) if re.fullmatch(pattern, name)])


class _Version(NamedTuple):
    """A file's content as we wrote it. Large weights are known by their time, which spares reading them."""

    size: int
    crc: int | None
    modified_ns: int | None = None

    @classmethod
    def of(cls, path: Path, size: int | None = None) -> "_Version":
        """With a `size`, the file as it would be if it were cut there."""
        status = path.stat()
        if status.st_size > _MOST_CHECKSUMMED_BYTES and path.suffix == ".safetensors":
            return cls(status.st_size, None, status.st_mtime_ns)
        crc, size = 0, status.st_size if size is None else size
        with path.open("rb") as file:
            while chunk := file.read(min(CHUNK_BYTES, size - file.tell())):
                crc = zlib.crc32(chunk, crc)
        return cls(size, crc)


class OwnedFolder:
    """A local folder that records each write before it makes it, so that the record survives any kill."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        """The files and folders that were written here. They may have been changed since."""
        return sorted(path.stem for path in (self.path / RECORD).glob("*.written"))

    def is_unchanged(self, name: str) -> bool:
        """Whether the file is as it was written."""
        with self._record(name) as record:
            return bool(self._unchanged(record))

    def adopt(self, name: str, as_it_is: bool = True) -> None:
        """Record a file from before there were records. Unless `as_it_is`, it counts as edited since."""
        with self._record(name) as record:
            self._store(name, record | {name: [_Version.of(self.path / name)] if as_it_is else []})

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old file or the new."""
        with self._record(name) as record:
            before = self._unchanged(record)
            if not before:
                self._make_room(name)
            self._store(name, {name: [*before.values(), _Version(len(data), zlib.crc32(data))]})
            draft = self.path / RECORD / f"{name}.draft"
            draft.write_bytes(data)
            os.replace(draft, self.path / name)

    def append(self, name: str, data: bytes) -> None:
        """It costs the same however long the file is. An edit is found by the next `write`."""
        path = self.path / name
        with self._record(name) as record:
            if not ((record and _is_file(path)) or path.is_char_device()):  # Such as a link to /dev/null.
                self._make_room(name)
            size = path.stat().st_size if path.exists() else 0
            known = [*record.get(name, ()), _Version(0, 0)]
            if before := next((each for each in known if each.size == size), None):
                self._store(
                    name, {name: [before, _Version(size + len(data), zlib.crc32(data, before.crc or 0))]}
                )
            with path.open("ab") as file:
                file.write(data)

    def cut(self, name: str, size: int) -> bool:
        """Shorten a file unless it was edited, and say if it has that size. Only shortening reads it."""
        path = self.path / name
        with self._record(name) as record:
            if size == path.stat().st_size:
                return any(each.size == size for each in record.get(name, ()))
            if before := self._unchanged(record):
                self._store(name, {name: [*before.values(), _Version.of(path, size)]})
                os.truncate(path, size)
            return bool(before)

    def log_file(self, name: str, heading: bytes) -> Path:
        """A file that others may append to and that is never cut. It is known by how it began."""
        path = self.path / name
        with self._record(name) as record:
            if record and _is_file(path):
                with path.open("rb") as file:
                    if any(zlib.crc32(file.read(each.size)) == each.crc for each in record[name][-1:]):
                        return path
        if not path.is_char_device():
            self.write(name, heading)
        return path

    def install(self, name: str, finished: Path) -> None:
        """Put a finished folder in place of the one of that name. Others' files in it stay where they can."""
        root, target, new = Folder.at(self.path), self.path / name, files_in(Folder.at(finished))
        versions = {f"{name}/{file}": [_Version.of(finished / file)] for file in new}
        with self._record(name) as record:
            if target.is_symlink() or not target.is_dir():
                self._make_room(name)
            old = self._unchanged(record)
            self._store(name, versions | {file: [old[file], *versions.get(file, ())] for file in old})
            stale = [file.removeprefix(f"{name}/") for file in old]
            remove_files(root / name, sorted(stale, key=lambda file: file not in _SEALS))
            needed = os.listdir(finished)
            others = [each for each in (root / name).names() if each in needed or _MODEL_FILE.fullmatch(each)]
            set_aside(root, [f"{name}/{each}" for each in others])
            _move_in(finished, target, as_a_whole=not target.exists())

    def _make_room(self, name: str) -> None:
        if os.path.lexists(self.path / name):
            set_aside(Folder.at(self.path), [name])

    def _unchanged(self, record: dict[str, list[_Version]]) -> dict[str, _Version]:
        root = self.path.resolve()
        paths = {name: root / name for name in record}
        found = {name: _Version.of(p) for name, p in paths.items() if p.is_file() and p.resolve() == p}
        return {name: version for name, version in found.items() if version in record[name]}

    @contextmanager
    def _record(self, name: str) -> Iterator[dict[str, list[_Version]]]:
        """The versions of each file at or under `name`. It is locked, as any rank may report a failure."""
        (self.path / RECORD).mkdir(parents=True, exist_ok=True)
        with _among_threads, (self.path / RECORD / "lock").open("a") as lock:
            with suppress(OSError):  # A file system without locks.
                fcntl.lockf(lock, fcntl.LOCK_EX)
            try:
                stored = json.loads((self.path / RECORD / f"{name}.written").read_bytes())
                record = {file: [_Version(*each) for each in stored[file]] for file in stored}
            except (FileNotFoundError, ValueError, TypeError):
                record = {}
            yield record

    def _store(self, name: str, record: dict[str, list[_Version]]) -> None:
        # One write in place: no kill divides it, and a full disk doesn't refuse it.
        with open(
            os.open(self.path / RECORD / f"{name}.written", os.O_RDWR | os.O_CREAT, 0o666), "wb"
        ) as file:
            file.write(json.dumps(record).encode().ljust(os.fstat(file.fileno()).st_size))


def write_page(path: Path, html: str) -> None:
    """Write a page that ends with its own checksum, by which the next one knows that it may replace it."""

    def signed(body: bytes) -> bytes:
        return body + b"\n<!-- megatrain %08x -->\n" % zlib.crc32(body)

    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = path.read_bytes() if _is_file(path) else b""
    if os.path.lexists(path) and earlier != signed(earlier[: -len(signed(b""))]):
        move(path, kept := unused_path(path.parent, f"{path.stem}.kept_{{}}{path.suffix}"))
        logger.warning("%s isn't as megatrain wrote it, so it is kept as %s.", path, kept)
    Folder.at(path.parent).publish(path.name, signed(html.encode()))


def refuse_occupied(out: Path) -> None:
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - set(_drafts(out.resolve(), out))):
        raise UserError(f"{out} already exists and is not an empty folder; remove it or choose another")


def aside_of(out: Path, token: str) -> Path:
    return out.parent / f".{out.name}.{token}.writing"


@contextmanager
def written_aside(out: Path, replace: bool = False, token: str | None = None) -> Iterator[Path]:
    """A folder that becomes `out` if the block succeeds, and vanishes if it doesn't.

    `out` must be new or empty. With `replace` it lies in a run folder, and is installed there.
    """
    with storage_errors(f"write {out}"):
        target = out if replace else out.resolve()
        if not replace:
            refuse_occupied(out)
        # A mount point can't be renamed over, and the working folder shouldn't be.
        is_fixed = not replace and (target.is_mount() or target == Path.cwd())
        aside = aside_of(target, token or secrets.token_hex(4))
        aside = target / aside.name if is_fixed else aside
        for left_by_a_kill in _drafts(target, target.parent) + ([] if replace else _drafts(target, target)):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        aside.mkdir(parents=True)
        try:
            yield aside
            Folder.at(aside).sync()
            if replace:
                OwnedFolder(out.parent).install(out.name, aside)
            else:
                _move_in(aside, target, as_a_whole=not is_fixed)
            Folder.at(aside.parent).sync()
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def _drafts(target: Path, place: Path) -> list[Path]:
    return list(place.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.writing"))


def _move_in(finished: Path, target: Path, as_a_whole: bool) -> None:
    if as_a_whole:
        os.rename(finished, target)  # It fails on anything but an empty folder.
        return
    for path in sorted(finished.iterdir(), key=lambda path: path.name in _SEALS):
        move(path, target / path.name)


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
