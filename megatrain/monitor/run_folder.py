"""A run's folder: its lock, status, resolved configuration and records."""

import errno
import fcntl
import json
import os
import re
import socket
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

import yaml

from megatrain.errors import UserError, listed, without_secrets
from megatrain.io.owned import RECORD, OwnedFolder, move, set_aside, unused_path
from megatrain.io.storage import Folder
from megatrain.monitor.liveness import Heartbeat, has_died, own_process
from megatrain.monitor.records import LAYERS, POSITIONS, end_of_records, is_number

State = Literal["running", "stopped", "finished", "failed"]

KILLED = "it ended without a word, as on a kill, the loss of its host or a lack of memory"
CONFIG_HEADER = "# The resolved configuration, which megatrain rewrites at each start.\n"
LOGS = ("metrics.jsonl", "skipped.jsonl", "bad_rows.jsonl", "samples.jsonl")
# A run only adds files to these, or leaves them to a library.
_FOLDERS = ("checkpoints", "tensorboard", "profile", "wandb")
_MOVING = ".earlier.moving"


class RunFolder:
    def __init__(self, path: str) -> None:
        if "://" in path:
            raise UserError(
                "output_dir must be a local folder; set checkpoint.dir to send checkpoints to a URL"
            )
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self.owned = OwnedFolder(self.path)
        self._lock: IO[str] | None = None
        self._heartbeat: Heartbeat | None = None

    def lock(self, launch: str = "", ended_launches: Collection[str] = ()) -> None:
        """Held until `unlock` or the end of the process, however that comes.

        A network file system keeps a lost host's lock for minutes, so that of an ended launch is broken.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._keep_unless(".lock", rb"(process \d+ on .*)?")
            with suppress(FileNotFoundError):
                if any(_start_of(self.path / ".lock").endswith(each.encode()) for each in ended_launches):
                    (self.path / ".lock").unlink()
            lock = (self.path / ".lock").open("a+")
        except OSError as error:
            raise UserError(f"output_dir: can't write to {self.path}: {error.strerror}") from None
        try:
            # Unlike flock, this kind isn't inherited by worker processes, which may outlive a killed run.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Others mean a file system without locks.
                with lock:
                    lock.seek(0)
                    owner = lock.read()
                raise UserError(
                    f"output_dir: another run ({owner}) is using {self.path}; stop it, or pick another folder"
                ) from None
        self._lock = lock
        with self._writing(".lock"):
            lock.truncate(0)
            owner = f"process {os.getpid()} on {socket.gethostname()}" + f", launch {launch}" * bool(launch)
            os.write(lock.fileno(), owner.encode())

    def unlock(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
            self.record_death(os.getpid())
        if self._lock:
            self._lock.close()

    def status(self) -> dict[str, Any]:
        """A run that died before anything could record that has failed, whatever its file says."""
        status = self._written_status()
        if status.get("status") == "running" and has_died(status, self.path / "status.json"):
            return {"status": "failed", "step": status.get("step"), "reason": KILLED}
        return status

    def write_status(self, state: State, step: int, reason: str | None = None) -> None:
        status = {"status": state, "step": step, "reason": without_secrets(reason)}
        if state == "running" and self._lock:
            status |= own_process()
            self._heartbeat = self._heartbeat or Heartbeat(self.path.absolute() / "status.json")
        self.replace("status.json", json.dumps(status, indent=2) + "\n")

    def record_death(self, pid: int) -> None:
        """That process of this host has left the run. Unless it or a later one has said more, it failed."""
        status = self._written_status()
        if status.items() >= (own_process() | {"pid": pid, "status": "running"}).items():
            with suppress(UserError):
                self.write_status("failed", status["step"], KILLED)

    def _written_status(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "status.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def config(self) -> dict[str, Any]:
        try:
            return dict(yaml.load((self.path / "config.yaml").read_bytes(), yaml.CSafeLoader))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            return {}

    def write_config(self, settings: dict[str, Any]) -> None:
        """A file of that name which the user wrote or edited is kept under another."""
        path = self.path / "config.yaml"
        with self._writing(path.name):
            if os.path.lexists(path) and not self.owned.is_unchanged(path.name):
                move(path, unused_path(self.path, "config.given_{}.yaml"))
        self.replace(path.name, CONFIG_HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def run_id(self) -> str | None:
        """The name by which the run knows its own checkpoints."""
        return (Folder.at(self.path / RECORD).read("id") or b"").decode(errors="replace") or None

    def set_run_id(self, run_id: str) -> None:
        if run_id != self.run_id():
            with self._writing(RECORD):
                Folder.at(self.path / RECORD).publish("id", run_id.encode())

    def log_file(self) -> Path:
        with self._writing("train.log"):
            return self.owned.log_file("train.log", b"The log of a megatrain run\n")

    def replace(self, name: str, text: str) -> None:
        with self._writing(name):
            self.owned.write(name, text.encode(errors="backslashreplace"))

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with self._writing(name):
            self.owned.append(
                name, "".join(json.dumps(each) + "\n" for each in without_secrets([*records])).encode()
            )

    def forget_after(self, name: str, step: int) -> None:
        """Drop the records of steps that will run again, and a last line that a kill cut short."""
        if name not in self.owned.names() or not (self.path / name).is_file():
            return
        with self._writing(name):
            # These may be too large to read into memory.
            if name in (LAYERS, POSITIONS) and self.owned.cut(name, end_of_records(self.path / name, step)):
                return
            lines = (self.path / name).read_bytes().splitlines(keepends=True)
            kept = [line for line in lines if is_record_up_to(line, step)]
            if kept != lines or not self.owned.is_unchanged(name):
                self.owned.write(name, b"".join(kept))

    def stop_is_requested(self) -> bool:
        return (self.path / "STOP").exists()

    def clear_stop_request(self) -> None:
        self._keep_unless("STOP", rb"\s*")
        (self.path / "STOP").unlink(missing_ok=True)

    def has_run(self) -> bool:
        return "status.json" in self.owned.names()

    def refuse_if_taken(self) -> None:
        """A new run doesn't move a model or data out of its way: they may be what it starts from."""
        paths = [] if self.has_run() else [self.path / name for name in ("final", *LOGS, LAYERS, POSITIONS)]
        if taken := [path.name for path in paths if _has_content(path)]:
            raise UserError(
                f"output_dir: {self.path} already has {listed(taken)}, which a run would replace and no run "
                "wrote; pick another folder, or move that away"
            )

    def is_half_moved(self) -> bool:
        return (self.path / _MOVING).is_dir()

    def earlier_runs(self) -> list[Path]:
        """The runs that were set aside, newest first."""
        numbered = [path for path in self.path.glob("earlier_*") if path.name[8:].isdecimal()]
        return [self.path / _MOVING, *sorted(numbered, key=lambda path: -int(path.name[8:]))]

    def set_earlier_run_aside(self) -> Path | None:
        """Move what the run wrote into a run folder of its own. Called again, it finishes after a kill."""
        if not (self.is_half_moved() or self.has_run() or (self.path / "checkpoints/latest").exists()):
            return None
        moving = self.path / _MOVING
        with self._writing(_MOVING):
            moving.mkdir(exist_ok=True)
            for name in (*_FOLDERS, *self.owned.names(), RECORD):
                if os.path.lexists(self.path / name) and not os.path.lexists(moving / name):
                    move(self.path / name, moving / name)
            move(moving, aside := unused_path(self.path, "earlier_{}"))
        return aside

    def _keep_unless(self, name: str, content: bytes) -> None:
        """Set aside what has this name, unless it is a file with such content."""
        path = self.path / name
        if (
            path.is_symlink()
            or path.is_dir()
            or (path.exists() and not re.fullmatch(content, _start_of(path)))
        ):
            set_aside(Folder.at(self.path), [name])

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"can't write {self.path / name}: {error.strerror}; "
                "fix the cause and run the same command to resume"
            ) from None


def is_record_up_to(line: bytes, step: float) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        return line.endswith(b"\n") and is_number(found := json.loads(line)["step"]) and found <= step
    return False


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size > 0
