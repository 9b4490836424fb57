"""Finishing a stop signal's save from its snapshot, in processes that outlive the launcher's kill."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from megatrain.checkpoint import shared_memory
from megatrain.checkpoint.lease import OWNER, read_owner
from megatrain.checkpoint.manifest import MANIFEST, ManifestBuilder
from megatrain.checkpoint.series import Series, name_of, remove_checkpoint
from megatrain.checkpoint.writer import Receipts, seal
from megatrain.io.storage import Folder
from megatrain.monitor.run_folder import RunFolder

_LOOK_S = 1.0
_PATIENCE_S = 24 * 3600
# It costs nothing until the rank has died, which closes the pipe.
_PROGRAM = f"import sys; sys.stdin.read(); from {__name__} import finish; finish(*sys.argv[1:])"


def stand_by(part: Path, checkpoints: Folder, run: Path, reason: str) -> "subprocess.Popen[bytes]":
    """Start the process that takes over this rank's save. Kill it once that is complete."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, str(part), checkpoints.path, str(run), reason],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,  # A launcher kills a rank's whole process group.
    )


def finish(part_path: str, checkpoints: str, run: str, reason: str) -> None:
    """Copy one rank's part to storage. A new launch that takes the lease first gets the snapshot."""
    source, root = Path(part_path), Folder.at(checkpoints)
    part, about = shared_memory.decode_receipt((source / shared_memory.RECEIPT).read_bytes())
    launch, series = shared_memory.launch_of(source.parents[1].name), Series(root)
    folder = root / f"{name_of(about['step'])}.saving-{launch}"
    receipts, deadline = Receipts(folder, launch), time.monotonic() + _PATIENCE_S

    def has_lease() -> bool:
        return read_owner(root).get("token") == launch and time.monotonic() < deadline

    def outwait_lease() -> None:
        while has_lease():
            time.sleep(_LOOK_S)
        receipts.give_up_in(0)

    with suppress(TimeoutError):
        for name in part.files:
            if has_lease():
                Folder.at(source).copy_file(name, folder)
        if has_lease() and part.number:
            receipts.leave(part)
            outwait_lease()
        elif has_lease():
            threading.Thread(target=outwait_lease, daemon=True).start()
            manifest = ManifestBuilder()
            manifest.add(part)
            receipts.collect(manifest, about["ranks"])
            if has_lease():
                seal(folder, manifest)
                series.recover()  # It puts this save in place, and clears away the one that was killed.
                RunFolder(run).write_status("stopped", about["step"], reason)
                root.remove_file(OWNER)
    if MANIFEST not in folder.names():
        remove_checkpoint(folder)
    if not read_owner(root) and (series.latest() or 0) >= about["step"]:
        for ended in shared_memory.ended_folders(source.parents[1].name.partition(launch)[0]):
            shared_memory.remove(ended)
