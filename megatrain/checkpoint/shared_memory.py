"""A run's folders in a host's /dev/shm, which outlive its processes.

Each rank of a launch has `megatrain-RUN-LAUNCH-RANK/`, locked while it lives. In that, `SERIAL/PART/` has one
rank's files of one snapshot, and then their receipt.
"""

import fcntl
import hashlib
import json
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from megatrain.checkpoint.manifest import Part
from megatrain.io.owned import sha256_of
from megatrain.io.storage import Folder

ROOT = Path("/dev/shm")
RECEIPT = "receipt.json"
_LOCK = "lock"
_CGROUPS = Path("/sys/fs/cgroup")


def prefix_of(place: str) -> str:
    """The start of the folders' names, for the run whose checkpoints are in `place`."""
    return f"megatrain-{hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}-"


def launch_of(folder: str) -> str:
    return folder.split("-")[2]


def make_locked(folder: Path) -> int:
    """Make a folder that only this user can enter. Closing the descriptor marks its rank as ended."""
    folder.mkdir(mode=0o700)
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    # Unlike flock, this kind isn't inherited by worker processes, which may outlive a killed run.
    fcntl.lockf(lock, fcntl.LOCK_EX)
    return lock


def is_private(folder: Path) -> bool:
    """Anyone can write in /dev/shm, so a folder with the right name may be a stranger's."""
    with suppress(OSError):
        status = folder.lstat()
        return (status.st_uid, stat.filemode(status.st_mode)) == (os.geteuid(), "drwx------")
    return False


def ended_folders(prefix: str) -> list[Path]:
    """The folders of ranks that no longer live."""
    found = []
    for folder in filter(is_private, sorted(ROOT.glob(f"{prefix}*-*"))):
        with suppress(OSError), (folder / _LOCK).open("rb") as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            found.append(folder)
    return found


def remove(folder: Path) -> None:
    """The lock goes last, so that the next launch still finds what an interrupted removal left."""
    for inner in folder.glob("*/"):
        shutil.rmtree(inner, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def decode_receipt(data: bytes) -> tuple[Part, dict[str, Any]]:
    """A rank's part, and what it says about the whole snapshot."""
    part, about = json.loads(data)
    return Part(*part), about


def is_intact(part: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        files = decode_receipt((part / RECEIPT).read_bytes())[0].files
        return all(sha256_of(Folder.at(part), name, size) == sha256 for name, (size, sha256) in files.items())
    return False


def free_bytes(prefix: str) -> int:
    """The room in /dev/shm, with what the run's own folders take."""
    room = shutil.disk_usage(ROOT).free if os.access(ROOT, os.W_OK) else 0
    with suppress(OSError):
        room += sum(path.stat().st_size for path in ROOT.glob(f"{prefix}*/*/*/*.safetensors"))
    return room


def free_memory() -> int:
    """Files in /dev/shm count against a job's or a container's limit too, and passing that kills it."""
    free, groups = psutil.virtual_memory().available, []
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        groups = [_CGROUPS / each for each in (own, *own.parents)]
    for group in groups:
        with suppress(OSError, ValueError, KeyError):  # A group without a limit says "max".
            used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free
