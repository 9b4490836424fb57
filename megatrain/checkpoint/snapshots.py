"""Snapshots: a checkpoint's files in the hosts' memory, each host's with a copy on the next.

Ranks write their parts as for a checkpoint, and join them into a manifest only to resume. So a snapshot costs
a host the same however many there are.
"""

import json
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint import handover, shared_memory
from megatrain.checkpoint.peers import Hosts
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.recovery import Leftovers, Snapshot
from megatrain.checkpoint.shared_memory import RECEIPT, decode_receipt, remove
from megatrain.checkpoint.store import CheckpointStore
from megatrain.checkpoint.tensor_files import boxes_to_save
from megatrain.checkpoint.writer import Contents, HostCopy, write_part
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.launcher import has_restarts_left, spans_hosts_under_torchrun
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder, storage_errors
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)

# How long a failing run waits for its writer, whose source on another host may be gone.
_ENDING_S = 5.0


@dataclass
class _Taking:
    step: int
    folder: Path
    error: Exception | None = None


class Snapshots:
    """One launch's snapshots. The constructor and the public methods are collective."""

    def __init__(self, config: CheckpointConfig, store: CheckpointStore, ranks: Ranks) -> None:
        self._config, self._store, self._ranks = config, store, ranks
        self.launch: str = ranks.broadcast(store.lease.token)
        self._prefix = shared_memory.prefix_of(store.place)
        self._hosts = Hosts(ranks, self._prefix)
        self.leftovers = Leftovers(self._prefix, self._hosts, ranks)
        self._folder = shared_memory.ROOT / self._name_of(ranks.rank)
        self._host_copy, self._opened, self._count = HostCopy(), ExitStack(), 0
        self._writing: tuple[_Taking, threading.Thread] | None = None
        self._whole: _Taking | None = None
        self._standby: subprocess.Popen[bytes] | None = None
        self._has_trained = False

    @property
    def step(self) -> int | None:
        """That of this launch's newest whole snapshot."""
        return self._whole.step if self._whole else None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """The block is the launch. After it nothing stays in memory, unless a restart needs it."""
        with self._opened, closing(self._hosts):
            try:
                if self._config.snapshot_every:
                    self._make_folder()
                    self._warn_of_launcher()
                yield
            except BaseException as error:
                if self._is_ahead(self.step) or self._is_ahead(self.leftovers.resumed_step):
                    folders = shared_memory.ROOT / f"{self._prefix}*"
                    logger.info("The last snapshot stays in %s, and the run will resume from it.", folders)
                elif isinstance(error, UserError) or len(self._hosts.all) == 1:
                    # After another failure on several hosts, the folder shows that this launch is over.
                    self._remove_all(with_earlier=self._has_trained)
                raise
            else:
                self._remove_all(with_earlier=True)
            finally:
                self._host_copy = HostCopy()

    def newer_than(self, checkpoint: Checkpoint | None, folder: RunFolder) -> Snapshot | None:
        """The newest whole snapshot that is of this run, and came after the store's newest checkpoint."""

        def is_usable(about: dict[str, Any]) -> bool:
            # A checkpoint that was removed or given up takes the snapshots after it along.
            if self._store.newest_ids[0] not in about["follows"]:
                return False
            if checkpoint:
                return bool(about["step"] > checkpoint.state["progress"]["step"])
            # The run folder may have been on the lost host, but then its launch still had the lease.
            run_id = folder.run_id()
            return bool(about["run"] == run_id if run_id else about["launch"] == self._store.lease.last_token)

        return self.leftovers.newest(is_usable, folder.path)

    def lack_of_room(self, tensors: Mapping[str, Shard]) -> str | None:
        """What a host lacks for snapshots of such tensors, if any does."""
        ranks, hosts, room = self._ranks, self._hosts, shared_memory.free_bytes(self._prefix)
        size = sum(box.values.nbytes for shard in tensors.values() for box in boxes_to_save(shard))
        sizes = ranks.gather_integers([size])
        need, copied = (sum(sizes[rank][0] for rank in host) for host in (hosts.own, hosts.before))
        if self._config.snapshot_every:
            need = 2 * (need + copied)  # The last one stays until the next is whole.
        else:  # The save that follows may take memory for its own copy.
            room = min(room, shared_memory.free_memory() // (1 + self._config.background))
        lack = (
            f"{shared_memory.ROOT} on {socket.gethostname()} has room for {room / 1e6:,.1f} MB, and "
            f"snapshots need {need / 1e6:,.1f} MB there; enlarge it (with Docker, --shm-size)"
        )
        (last,) = ranks.reduce_integers([ranks.rank if need > room else -1], "max")
        return ranks.broadcast(lack, last) if last >= 0 else None

    def take(self, step: int, contents: Contents, run_id: str, in_background: bool) -> None:
        """Start a snapshot. On return the tensors may change."""
        self.settle()
        self._drop_leftovers()
        self._make_folder()
        if copied := self._config.snapshot_every and self._hosts.before:
            self._hosts.connect()
        with self._ranks.together():
            if in_background:
                contents = contents._replace(tensors=self._host_copy.take(contents.tensors))
            self._hosts.is_written.clear()
        self._count += 1
        taking, own = _Taking(step, self._folder / str(self._count)), self._hosts.own
        about = {"step": step, "ranks": self._ranks.size, "run": run_id, "follows": self._store.newest_ids}
        arguments = (taking, contents, about, (copied or [])[own.index(self._ranks.rank) :: len(own)])
        self._writing = taking, threading.Thread(target=self._write, args=arguments, daemon=True)
        self._writing[1].start()
        if not in_background:
            self.settle()

    def settle(self) -> None:
        """Return when the snapshot in progress is whole on all hosts, with its copies, or has failed."""
        if self._writing is None:
            return
        taking, thread = self._writing
        try:
            with self._ranks.patiently():
                thread.join()
                if taking.error:
                    raise taking.error
            self._whole = taking
        except UserError as error:
            logger.warning("There is no snapshot of step %d: %s", taking.step, error)
            remove(taking.folder)
        self._writing = None

    def after_update(self) -> None:
        """A step counts only once the snapshot before it is whole, which bounds what a lost host costs."""
        self.settle()
        self._drop_leftovers()

    def hand_over(self, reason: str) -> None:
        """If this rank dies before `take_back`, another process makes a checkpoint of the newest snapshot."""
        assert self._whole is not None
        with suppress(OSError):  # The next launch on these hosts still finds the snapshot.
            part, store = self._whole.folder / str(self._ranks.rank), self._store
            self._standby = handover.stand_by(part, store.series.root, store.run_folder, reason)
            store.lease.is_handed_over = True

    def take_back(self) -> None:
        if self._standby:
            with self._standby:
                self._standby.kill()
        self._standby, self._store.lease.is_handed_over = None, False

    def forget(self) -> None:
        """Remove the run's snapshots, since they hold a state that it has given up."""
        self.settle()
        self.take_back()
        self._whole = None
        with self._ranks.together():
            self.leftovers.drop(is_replaced=True)
            self._remove_older()

    def _warn_of_launcher(self) -> None:
        if spans_hosts_under_torchrun() and not has_restarts_left():
            logger.warning(
                "torchrun has no restarts left, so a lost host ends the job; raise --max-restarts."
            )

    def _is_ahead(self, step: int | None) -> bool:
        return step is not None and step > self._store.completed_step

    def _name_of(self, rank: int) -> str:
        return f"{self._prefix}{self.launch}-{rank}"

    def _make_folder(self) -> None:
        with self._ranks.together(), storage_errors(f"keep snapshots in {shared_memory.ROOT}"):
            if not shared_memory.is_private(self._folder):
                self._opened.callback(os.close, shared_memory.make_locked(self._folder))

    def _write(self, taking: _Taking, contents: Contents, about: dict[str, Any], copied: list[int]) -> None:
        rank, folder = self._ranks.rank, Folder.at(taking.folder)
        try:
            with storage_errors(f"write to {shared_memory.ROOT} on {socket.gethostname()}"):
                self._remove_older()
                part = write_part(folder / str(rank), rank, *contents)
                (folder / str(rank)).publish(RECEIPT, json.dumps([part, about]).encode())
                self._hosts.is_written.set()
                for other in copied:
                    source, copy = f"{self._name_of(other)}/{taking.folder.name}/{other}", folder / str(other)
                    receipt = b"".join(self._hosts.read(other, f"{source}/{RECEIPT}"))
                    for name in decode_receipt(receipt)[0].files:
                        copy.write(name, self._hosts.read(other, f"{source}/{name}"))
                    copy.publish(RECEIPT, receipt)
        except Exception as error:
            taking.error = error
        finally:
            self._hosts.is_written.set()

    def _remove_older(self) -> None:
        for folder in list(self._folder.glob("*/")) if shared_memory.is_private(self._folder) else ():
            if self._whole is None or folder != self._whole.folder:
                remove(folder)

    def _drop_leftovers(self) -> None:
        self._has_trained = True
        self.leftovers.drop(is_replaced=bool(self._whole) or not self._is_ahead(self.leftovers.resumed_step))

    def _remove_all(self, with_earlier: bool) -> None:
        if self._writing:
            self._writing[1].join(_ENDING_S)
        if shared_memory.is_private(self._folder):
            remove(self._folder)
        for folder in shared_memory.ended_folders(self._prefix) if with_earlier else ():
            remove(folder)
