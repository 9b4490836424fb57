"""Finding a whole snapshot among what earlier launches left in the hosts' memory, and reading it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.checkpoint import shared_memory
from megatrain.checkpoint.manifest import MANIFEST, ManifestBuilder
from megatrain.checkpoint.peers import Hosts
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.shared_memory import RECEIPT, decode_receipt, launch_of, remove
from megatrain.distributed.agreement import Ranks
from megatrain.io.storage import Folder

logger = logging.getLogger(__name__)


class Snapshot(Checkpoint):
    """A checkpoint whose files lie in the hosts' memory."""


class _Copy(NamedTuple):
    """One rank's files of a snapshot: the rank that now serves them, and their folder in its /dev/shm."""

    rank: int
    path: str


class Leftovers:
    """What a run's earlier launches left on this host."""

    def __init__(self, prefix: str, hosts: Hosts, ranks: Ranks) -> None:
        """Collective."""
        self._hosts, self._ranks = hosts, ranks
        self._folders = shared_memory.ended_folders(prefix)
        self.launches = set(ranks.reduce_counts({launch_of(each.name): 1 for each in self._folders}, "max"))
        """Those that have lost a rank on any host, and so are over, whatever locks they still hold."""
        self.resumed_step: int | None = None
        self._resumed: set[Path] = set()

    def newest(self, is_usable: Callable[[dict[str, Any]], bool], run: Path) -> Snapshot | None:
        """Collective. The newest whole snapshot. `is_usable` judges each on the first rank."""
        if not self.launches:
            return None
        ranks, folders = self._ranks, self._folders if self._hosts.own[0] == self._ranks.rank else []
        parts = [path.parent for folder in folders for path in folder.glob(f"*/*/{RECEIPT}")]
        listed = ranks.gather({str(part.relative_to(shared_memory.ROOT)): _about(part) for part in parts})
        copies: dict[tuple[str, str, int], list[_Copy]] = defaultdict(list)
        abouts: dict[tuple[str, str], dict[str, Any]] = {}
        for host in self._hosts.all:
            for path, about in listed[host[0]].items():
                folder, serial, number = path.split("/")
                launch = launch_of(folder)
                found = copies[launch, serial, int(number)]
                # Originals come first, which spreads the reading over the hosts.
                place = 0 if folder.endswith(f"-{number}") else len(found)
                found.insert(place, _Copy(host[int(number) % len(host)], path))
                abouts |= {(launch, serial): about | {"launch": launch}} if about else {}
        for (launch, serial), about in sorted(abouts.items(), key=lambda item: -item[1]["step"]):
            if not ranks.broadcast(ranks.is_first and is_usable(about)):
                continue
            intact = self._intact([copies[launch, serial, number] for number in range(about["ranks"])])
            if all(intact) and (snapshot := self._open(intact, about["step"], run)):
                return snapshot
            logger.warning("The snapshot of step %d isn't whole on these hosts.", about["step"])
        return None

    def drop(self, is_replaced: bool) -> None:
        """Remove all but the snapshot that the run went on from, and that too once it `is_replaced`."""
        for folder in self._folders if self._hosts.own[0] == self._ranks.rank else ():
            for part in list(folder.glob("*/*/")):
                if part not in self._resumed:
                    remove(part)
                elif is_replaced:  # Its JSON stays, since a loader reads its place only when it needs that.
                    for path in [part / RECEIPT, *part.glob("*.safetensors")]:
                        path.unlink(missing_ok=True)
            if not any(part.is_relative_to(folder) for part in self._resumed):
                remove(folder)
        if is_replaced or self.resumed_step is None:
            self._folders, self.resumed_step = [], None

    def _intact(self, parts: list[list[_Copy]]) -> list[list[_Copy]]:
        """Collective. Each part's copies from the first whose checksums hold."""
        ranks, checked = self._ranks, set[_Copy]()
        while all(parts) and (fresh := {copies[0] for copies in parts} - checked):
            with ranks.patiently():
                own = [each for each in fresh if each.rank == ranks.rank]
                bad = [each for each in own if not shared_memory.is_intact(shared_memory.ROOT / each.path)]
            damaged = {_Copy(*each) for found in ranks.gather(bad) for each in found}
            parts = [[each for each in copies if each not in damaged] for copies in parts]
            checked |= fresh
        return parts

    def _open(self, parts: list[list[_Copy]], step: int, run: Path) -> Snapshot | None:
        self._hosts.connect()
        files = _Files(self._hosts, [copies[0] for copies in parts])
        if not (manifest := self._ranks.on_rank_zero(files.joined_receipts)):
            return None
        files.manifest, self.resumed_step = manifest.encode(), step
        here = (each for copies in parts for each in copies if each.rank in self._hosts.own)
        self._resumed = {shared_memory.ROOT / each.path for each in here}
        with self._ranks.together():
            return Snapshot(Folder(files, "", f"the snapshot of step {step}"), False, run)


class _Files:
    """As much of an fsspec file system as the checkpoint's reader needs."""

    def __init__(self, hosts: Hosts, parts: list[_Copy]) -> None:
        self._hosts, self._parts = hosts, parts
        self.manifest = b""

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        name = path.removeprefix("/")
        if name == MANIFEST:
            return self.manifest
        number = int(name[5:].partition(".")[0].partition("_")[0]) if name.startswith("rank_") else 0
        return self._read(self._parts[number], name, start, end)

    def joined_receipts(self) -> str | None:
        """The manifest, or None if the parts don't fit together."""
        manifest = ManifestBuilder()
        with suppress(ValueError):
            for part in self._parts:
                manifest.add(decode_receipt(self._read(part, RECEIPT))[0])
            return manifest.finish().encode().decode()
        return None

    def _read(self, part: _Copy, name: str, start: int = 0, end: int | None = None) -> bytes:
        return b"".join(self._hosts.read(part.rank, f"{part.path}/{name}", start, end))


def _about(part: Path) -> dict[str, Any] | None:
    """What the first rank's part says about the whole snapshot."""
    with suppress(OSError, ValueError, TypeError):
        return decode_receipt((part / RECEIPT).read_bytes())[1] if part.name == "0" else None
    return None
