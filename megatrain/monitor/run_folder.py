"""A run's folder: its lock, status, resolved configuration and records."""

import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any, Literal

import yaml

from megatrain.errors import UserError

State = Literal["running", "stopped", "finished", "failed"]

_CONFIG_HEADER = "# The resolved configuration, which megatrain rewrites at each start.\n"
_RESULTS = (
    *("checkpoints", "final", "base", "value_base", "tensorboard", "config.yaml", "status.json", "train.log"),
    *("metrics.jsonl", "skipped.jsonl", "bad_rows.jsonl", "samples.jsonl", "expert_loads.json"),
    *("profile", "wandb", "wandb_id.txt", "aim_id.txt"),
)


class RunFolder:
    def __init__(self, path: str) -> None:
        if "://" in path:
            raise UserError(
                "output_dir must be a local folder; set checkpoint.dir to send checkpoints to a URL"
            )
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self._lock: IO[str] | None = None

    def lock(self) -> None:
        """Held until `unlock` or the end of the process, however that comes."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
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
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def status(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "status.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def write_status(self, state: State, step: int, reason: str | None = None) -> None:
        self.replace(
            "status.json", json.dumps({"status": state, "step": step, "reason": reason}, indent=2) + "\n"
        )

    def config(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load((self.path / "config.yaml").read_bytes()))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            return {}

    def write_config(self, settings: dict[str, Any]) -> None:
        """A file of that name which the user wrote is kept under another."""
        path = self.path / "config.yaml"
        if path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER.encode()):
            path.rename(self._unused("config.given_{}.yaml"))
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        self.replace(path.name, _CONFIG_HEADER + text)

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with self._writing(name), (self.path / name).open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))

    def forget_after(self, name: str, step: int) -> None:
        """Drop the records of steps that will run again, and a last line that a kill cut short."""
        path = self.path / name
        if not path.exists():
            return
        with path.open("r+b") as file:
            kept = 0
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except (ValueError, KeyError, TypeError):
                    pass
                kept += len(line)
            file.truncate(kept)

    def stop_is_requested(self) -> bool:
        return (self.path / "STOP").exists()

    def clear_stop_request(self) -> None:
        (self.path / "STOP").unlink(missing_ok=True)

    def set_earlier_run_aside(self) -> Path | None:
        results = [name for name in _RESULTS if (self.path / name).exists()]
        if not results:
            return None
        aside = self._unused("earlier_{}")
        aside.mkdir()
        for name in results:
            (self.path / name).rename(aside / name)
        return aside

    def replace(self, name: str, text: str) -> None:
        aside = self.path / f".{name}.{os.getpid()}"
        with self._writing(name):
            try:
                aside.write_text(text, encoding="utf-8", errors="backslashreplace")
                aside.replace(self.path / name)
            finally:
                aside.unlink(missing_ok=True)

    def _unused(self, pattern: str) -> Path:
        paths = (self.path / pattern.format(number) for number in count(1))
        return next(path for path in paths if not path.exists())

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"can't write {self.path / name}: {error.strerror}; "
                "fix the cause and run the same command to resume"
            ) from None
