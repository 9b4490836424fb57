"""Pretraining and then DPO on two hosts that share only an S3 server, with the link cut during each.

The hosts are network namespaces, so it needs root, `ip`, and SeaweedFS's `weed` on PATH or as `make` puts it.
"""

import importlib
import json
import multiprocessing
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

import fsspec
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatrain.cli.main import main as megatrain
from tools.namespaces import Host, network
from tools.soaking import make_inputs, start

_FIRST = "10.99.0.1"
_S3 = {"key": "hosts", "secret": secrets.token_hex(12), "endpoint_url": f"http://{_FIRST}:8333"}
_STEPS = 12


@contextmanager
def _hosts(folder: Path) -> Iterator[list[Host]]:
    """The first also runs the S3 server."""
    with network(2) as hosts, ExitStack() as stack:
        credentials = [{"accessKey": _S3["key"], "secretKey": _S3["secret"]}]
        identity = {
            "name": "hosts",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3").mkdir()
        (folder / "s3/s3.json").write_text(json.dumps({"identities": [identity]}))
        weed = shutil.which("weed") or os.path.join(sys.prefix, "seaweedfs/bin/weed")
        flags = f"""server -s3 -dir=. -s3.config=s3.json -ip=127.0.0.1 -s3.ip.bind={_FIRST}
            -master.telemetry=false -filer.localSocket=filer.sock -s3.localSocket=s3.sock
            -master.volumeSizeLimitMB=256 -volume.max=32 -volume.minFreeSpace=100MiB"""
        log = stack.enter_context((folder / "s3/log").open("w"))
        command = ["ip", "netns", "exec", hosts[0].name, weed, *flags.split()]
        server = stack.enter_context(subprocess.Popen(command, cwd=folder / "s3", stdout=log, stderr=log))
        stack.callback(server.kill)
        yield hosts


def _on_host(host: Host, folder: Path, rank: int, ranks: int, work: Callable[[], object]) -> None:
    host.enter()
    os.chdir(folder / f"host{rank}")
    os.environ.update(MASTER_ADDR=_FIRST, MASTER_PORT="29500")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="*", no_proxy="*")
    fsspec.config.conf["s3"] = _S3
    torch.set_num_threads(1)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(output, 1)
    os.dup2(output, 2)
    work()


def _make_bucket() -> None:
    for _ in range(120):
        try:
            fsspec.filesystem("s3").makedirs("runs", exist_ok=True)
            return fsspec.filesystem("s3").pipe_file("runs/ready", b"yes")
        except Exception:  # The server takes no writes at first.
            time.sleep(1)
    raise SystemExit("the S3 server didn't start")


def _hashes(run: Path) -> list[str]:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [record["batch_hash"] for record in map(json.loads, lines) if "batch_hash" in record]


def main() -> None:
    for module in ("megatrain.running.run", "megatrain.engines.fsdp", "megatrain.tasks.dpo", "s3fs"):
        importlib.import_module(module)
    folder = Path(tempfile.mkdtemp(prefix="megatrain-hosts-"))
    first = folder / "host0"
    common = [word.replace(f"{first}/", "") for word in make_inputs(first, dropout=0)]
    common += ["--train.max_steps", str(_STEPS), "--compile", "false", "--distributed.timeout", "45 s"]
    pairs = ({"prompt": f"a {n}", "chosen": "b c", "rejected": f"d {n}"} for n in range(40))
    (first / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    shutil.copytree(first, folder / "host1")
    on_pairs = ["--data.train", "pairs.jsonl", "--data.eval", "pairs.jsonl", "--data.train_on_eval", "true"]
    stages = {"pretrain": common, "dpo": [*common, *on_pairs, "--model.path", "runs/pretrain"]}

    with _hosts(folder) as hosts:

        def launch(ranks: int, work: Callable[[], object]) -> list[BaseProcess]:
            return [start(_on_host, hosts[rank], folder, rank, ranks, work) for rank in range(ranks)]

        def train(ranks: int, stage: str, name: str) -> list[BaseProcess]:
            places = ["--output_dir", f"runs/{name}", "--checkpoint.dir", f"s3://runs/{name}"]
            return launch(ranks, lambda: megatrain([stage, *stages[stage], *places]))

        def require(processes: list[BaseProcess], succeeds: bool = True) -> None:
            for process in processes:
                process.join()
                if (process.exitcode == 0) != succeeds:
                    raise SystemExit(
                        f"FAILED: a rank ended with {process.exitcode}; see {folder}/host*/output"
                    )

        require(launch(1, _make_bucket))
        for stage in stages:
            ranks = train(2, stage, stage)
            while len(_hashes(first / "runs" / stage)) < 7 and ranks[0].is_alive():
                time.sleep(0.01)
            hosts[1].plug(False)
            if stage == "pretrain":
                require(ranks, succeeds=False)
            time.sleep(5)
            hosts[1].plug(True)
            require(train(2, stage, stage) if stage == "pretrain" else ranks)
            require(train(1, stage, f"unbroken-{stage}"))
            cut, unbroken = (_hashes(first / "runs" / name) for name in (stage, f"unbroken-{stage}"))
            if cut != unbroken or len(cut) != _STEPS:
                raise SystemExit(f"FAILED: the batches of {stage} differ; see {folder}")
        require(launch(1, lambda: megatrain(["export", "s3://runs/dpo", "exported"])))
    if (
        len({(first / name / "model.safetensors").read_bytes() for name in ("exported", "runs/dpo/final")})
        > 1
    ):
        raise SystemExit(f"FAILED: the exports differ; see {folder}")
    print(
        "Pretraining resumed after a cut that outlasted the timeout, and DPO went on through one of 5 s. "
        f"Both had an unbroken run's batches, and the export from S3 equals final/. The runs are in {folder}"
    )


if __name__ == "__main__":
    try:
        main()
    finally:
        for child in multiprocessing.active_children():
            child.kill()
