"""A run's checkpoints: saving them in the background, and finding the one to resume from."""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.checkpoint.lease import Lease, read_owner
from megatrain.checkpoint.manifest import MANIFEST, STATE, DamagedCheckpoint, ManifestBuilder
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.series import Retention, Series, remove_checkpoint
from megatrain.checkpoint.writer import Contents, HostCopy, Receipts, seal, write_part
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.agreement import MEETING_S, Ranks, describe
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder, storage_errors

logger = logging.getLogger(__name__)

# A network file system can take this long to show one host what another wrote.
VISIBILITY_S = 70.0
# How long the first rank of a failing run waits for the others' parts.
CLOSING_S = 5.0


@dataclass
class _Save:
    step: int
    name: str
    receipts: Receipts
    error: Exception | None = None
    part_written: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)


class CheckpointStore:
    """`newest_usable`, `save` and `wait` are collective. The other methods are each rank's own."""

    def __init__(self, config: CheckpointConfig, output_dir: str, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._root = Folder.at(config.dir) if config.dir else Folder.at(output_dir) / "checkpoints"
        self.run_folder = Path(output_dir)
        self.place = os.path.realpath(self._root.inner) if self._root.is_local else self._root.path
        """Where the checkpoints are, however the folder is spelled or linked."""
        self.series = Series(self._root)
        self._retention = Retention(self.series, config)
        self.lease = Lease(self._root)
        self.completed_step = -1
        """That of the newest checkpoint which is known to be complete."""
        self.newest_ids: list[str | None] = [None]
        """On the first rank, the checksums of that checkpoint's state and of one that is being saved."""
        self._is_claimed = False
        self._host_copy = HostCopy()
        self._save: _Save | None = None

    def path_of(self, step: int) -> str:
        return self.series.folder_of(step).path

    def open(self, step: int) -> Checkpoint:
        return Checkpoint(self.series.folder_of(step), self._ranks.is_first, self.run_folder)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path == self.path_of(checkpoint.state["progress"]["step"])

    def claim(self, ended_launches: Collection[str] = ()) -> None:
        """Collective: take the folder for this run, and check that every rank sees it. Once is enough."""
        if self._is_claimed:
            return
        token = self._ranks.on_rank_zero(lambda: self._take_folder(ended_launches))
        with self._ranks.together(), storage_errors(f"read {self._root.path}"):
            self._await_owner(token)
        self._is_claimed = True

    def newest_usable(self) -> Checkpoint | None:
        """The newest checkpoint whose checksums hold. None only if there never was one."""
        self.claim()
        faults = []
        for step in self._ranks.on_rank_zero(self._completed_steps):
            try:
                newest = self._open_verified(step)
                self.completed_step, self.newest_ids = step, [newest.manifest.files[STATE].sha256]
                return newest
            except DamagedCheckpoint as damage:
                faults.append(f"  {damage}")
                if self._ranks.is_first:
                    logger.warning("Looking for an earlier checkpoint, because %s", damage)
                    self._retention.damaged.add(step)
        if faults:
            advice = "Restore one from a copy, or move that folder away to start afresh."
            raise UserError("\n".join([f"no checkpoint in {self._root.path} is usable:", *faults, advice]))
        return None

    def save(
        self,
        step: int,
        tensors: Mapping[str, Shard],
        state: Mapping[str, Any],
        files: Mapping[str, bytes],
        entries: Mapping[str, Any] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Start a save of what `Contents.of` takes. On return the tensors may change."""
        self.claim()
        self.wait(meanwhile)
        name, token = self._ranks.on_rank_zero(lambda: self._begin(step))
        with self._ranks.together():
            source = self._host_copy.take(tensors) if self._config.background else tensors
            contents = Contents.of(self._ranks.rank, source, state, files, entries)
        self.newest_ids = [self.newest_ids[0], hashlib.sha256(contents.files.get(STATE, b"")).hexdigest()]
        self._save = _Save(step, name, Receipts(self._root / name, token))
        arguments = (self._save, contents)
        threading.Thread(target=self._write, args=arguments, name="checkpoint-save", daemon=True).start()
        if not self._config.background:
            self.wait(meanwhile)

    def failure(self) -> Exception | None:
        """What has gone wrong so far with this rank's part of the save in progress."""
        return self._save.error if self._save else None

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Return when the last save is complete, or raise its error on every rank.

        Until then, all ranks call `meanwhile` together about once a second.
        """
        if (save := self._save) is None:
            return
        try:
            for event in (save.part_written, save.ended):
                while self._ranks.reduce_integers([not event.wait(MEETING_S)], "max")[0]:
                    meanwhile()
                self._ranks.raise_any(save.error)
                save.receipts.give_up_in(VISIBILITY_S)
        except Exception:
            self._end(save, patience_s=0)
            raise
        self._save, self.completed_step, self.newest_ids = None, save.step, self.newest_ids[-1:]

    def close(self) -> None:
        """Let a save in progress finish if it can, and free the folder. It needs no other rank."""
        if self._save:
            self._end(self._save, CLOSING_S)
        self.lease.release()
        self._host_copy = HostCopy()

    def _take_folder(self, ended_launches: Collection[str]) -> str:
        with storage_errors(f"write checkpoints to {self._root.path}", "Check checkpoint.dir and output_dir"):
            # In the run folder, the run's own lock has shown that the last owner is gone.
            self.lease.take(not (self._config.dir or self._root.is_link), ended_launches)
            self.series.recover()
        return self.lease.token

    def _await_owner(self, token: str) -> None:
        deadline = time.monotonic() + VISIBILITY_S
        while read_owner(self._root).get("token") != token:
            if time.monotonic() > deadline:
                raise UserError(
                    f"rank {self._ranks.rank} doesn't see what rank 0 wrote in {self._root.path}; "
                    "set checkpoint.dir to a shared file system or object storage that only this run uses"
                )
            time.sleep(0.1)

    def _completed_steps(self) -> list[int]:
        with storage_errors(f"read {self._root.path}"):
            return list(self.series.completed_steps())

    def _open_verified(self, step: int) -> Checkpoint:
        checkpoint, fault = None, None
        with self._ranks.patiently():
            try:
                checkpoint = self.open(step)
            except DamagedCheckpoint as damage:
                fault = damage.fault
        fault = next(filter(None, self._ranks.gather(fault)), None)
        if fault or checkpoint is None:
            raise DamagedCheckpoint(self.path_of(step), str(fault))
        checkpoint.verify(self._ranks)
        return checkpoint

    def _begin(self, step: int) -> list[str]:
        token = secrets.token_hex(4)
        with self._save_errors(step):
            self.lease.check()
            return [self.series.begin(step, token), token]

    def _write(self, save: _Save, contents: Contents) -> None:
        folder = self._root / save.name
        try:
            with self._save_errors(save.step):
                part = write_part(folder, self._ranks.rank, *contents)
                if not self._ranks.is_first:
                    save.receipts.leave(part)
                    return
                save.part_written.set()
                manifest = ManifestBuilder()
                manifest.add(part)
                save.receipts.collect(manifest, self._ranks.size)
                self.lease.check()
                seal(folder, manifest)
                self.series.commit(save.step, save.name)
            self._prune(save.step)
        except Exception as error:
            save.error = error
            self._discard(folder)
        finally:
            save.part_written.set()
            save.ended.set()

    def _discard(self, folder: Folder) -> None:
        """Give back the space of a failed save: a full disk also keeps the run from recording its end."""
        with contextlib.suppress(Exception):
            is_own = self._root.is_local or read_owner(self._root).get("token") == self.lease.token
            if self._ranks.is_first and is_own and MANIFEST not in folder.names():
                remove_checkpoint(folder, is_unfinished=True)

    def _prune(self, step: int) -> None:
        try:
            self._retention.prune(step)
        except Exception as error:
            logger.warning("Couldn't remove old checkpoints in %s: %s", self._root.path, describe(error))

    def _end(self, save: _Save, patience_s: float) -> None:
        save.part_written.wait()
        save.receipts.give_up_in(patience_s)
        save.ended.wait()
        if save.error:
            # Other ranks may have written more since the first gave up.
            self._discard(self._root / save.name)
        self._save = None

    def _save_errors(self, step: int) -> contextlib.AbstractContextManager[None]:
        advice = "Earlier checkpoints are intact: fix the cause and run the same command to resume"
        return storage_errors(f"save the checkpoint {self.path_of(step)}", advice)
