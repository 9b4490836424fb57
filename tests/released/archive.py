"""A working folder as one small file that opens anywhere."""

import hashlib
import io
import json
import socket
import tarfile
from pathlib import Path

from tests.released.inputs import LARGE, write_large_corpus

STORED = Path(__file__).parent
"""It has a folder for each released commit."""
# A run names its frozen base by an absolute path. The archive has this in place of the working folder.
_FOLDER = b"/WORKING_FOLDER"


def pack(folder, archive):
    files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(set(files) - {folder / LARGE}):
            content = path.read_bytes().replace(bytes(folder), _FOLDER)
            if path.name == ".lock":
                content = content.replace(socket.gethostname().encode(), b"host")
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    for path in folder.rglob("*"):
        if path.is_file() and _FOLDER in (content := path.read_bytes()):
            path.write_bytes(content.replace(_FOLDER, bytes(folder)))
            for step in path.parents:
                if step.name.startswith("step_"):
                    _list_again(step, path)
    return folder


def unpack_runs(folder, release="d111625"):
    write_large_corpus(unpack(STORED / release / "runs.tar.xz", folder))
    return folder


def _list_again(step, path):
    """Give the manifest the file's new checksum, as docs/checkpoints.md defines it."""
    manifest, content = json.loads((step / "manifest.json").read_text()), path.read_bytes()
    entry = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest["files"][str(path.relative_to(step))] = entry
    del manifest["sha256"]
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (step / "manifest.json").write_text(json.dumps(manifest | {"sha256": digest}))
