import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest

KEY, SECRET = "tests", secrets.token_hex(12)
PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path


@pytest.fixture(scope="session", autouse=True)
def s3_server(tmp_path_factory):
    """SeaweedFS on loopback. It takes no writes for its first 15 s, so it starts while other tests run."""
    weed = shutil.which("weed") or shutil.which("weed", path=os.path.join(sys.prefix, "seaweedfs", "bin"))
    if not weed:
        yield None
        return
    folder, ports = tmp_path_factory.mktemp("s3"), dict(zip(PORT_FLAGS, _free_ports(), strict=True))
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=100MiB"]
    command += ["-master.electionTimeout=300ms", "-master.heartbeatInterval=50ms"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    yield Server(process, ports["-s3.port"], folder / "log")
    process.kill()
    process.wait()


@pytest.fixture(scope="session")
def s3_settings(s3_server):
    """fsspec's settings for the server, which has a bucket named `runs`."""
    if s3_server is None:
        pytest.skip("needs SeaweedFS's `weed`, on PATH or in seaweedfs/bin of the environment")
    s3fs = pytest.importorskip("s3fs")
    settings = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{s3_server.port}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        _await_port(s3_server)
        (bucket := s3fs.S3FileSystem(**settings)).mkdir("runs")
        # A write that is retried while the server starts can land again after a test has removed its file.
        bucket.pipe("runs/ready", bytes(2**16))
        yield settings


@pytest.fixture
def s3_url(s3_settings, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", dict(s3_settings))
    return f"s3://runs/{secrets.token_hex(4)}"


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    """A place for checkpoints. The brackets would trip anything that took a path for a pattern."""
    parent = request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path
    return f"{parent}/run[1]"


def _free_ports():
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORT_FLAGS]
        return [each.getsockname()[1] for each in sockets]


def _await_port(server):
    deadline = time.monotonic() + 90
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", server.port), timeout=1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS didn't start:\n{server.log.read_text()[-3000:]}")
