"""What a snapshot costs a real run on two ranks, each a host that copies the other's, with a core each.

Every second step is followed by a snapshot. Its cost is how much longer the next step takes than the others,
which includes the cycles that writing and copying take from training.
"""

import argparse
import json
import os
import socket
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import LlamaConfig

from megatrain.cli.main import main as megatrain
from megatrain.training.saving import Saver
from tools.soaking import VOCABULARY, make_inputs, start

_SEQ_LEN, _WARM_STEPS = 512, 3


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py snapshots", description=__doc__)
    parser.add_argument("--width", type=int, default=256, help="of a Llama with four layers")
    parser.add_argument("--batch_size", type=int, default=16, help=f"rows of {_SEQ_LEN} tokens")
    parser.add_argument("--snapshots", type=int, default=8, help="at least 2")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, folder = probe.getsockname()[1], Path(name)
        probe.close()
        flags = make_inputs(folder, dropout=0)
        sizes = {"hidden_size": options.width, "intermediate_size": 3 * options.width, "num_hidden_layers": 4}
        LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes).save_pretrained(folder / "model")
        flags += f"""--data.seq_len {_SEQ_LEN} --train.batch_size {options.batch_size} --compile false
            --train.max_steps {_WARM_STEPS + 2 * max(2, options.snapshots)} --checkpoint.snapshot_every 2
            --checkpoint.every null --eval.every null --output_dir {folder / "run"}""".split()
        for rank in [start(_train, rank, port, flags, folder) for rank in range(2)]:
            rank.join()
            if rank.exitcode:
                raise SystemExit((folder / "output").read_text())
        ends = json.loads((folder / "ends").read_text())[_WARM_STEPS - 1 :]
        size = sum(path.stat().st_size for path in folder.glob("run/checkpoints/step_*/*.safetensors"))
    print(f"Steps of {_SEQ_LEN * options.batch_size:,} tokens, and snapshots of {size / 1e6:.0f} MB.\n")
    print("| Time | A step | A snapshot adds: median | Each | Every 10 steps |\n" + "|---" * 5 + "|")
    for name, clock in zip(("By the clock", "Rank 0's CPU"), zip(*ends, strict=True), strict=True):
        times = [after - before for before, after in pairwise(clock)]
        costs = [after - plain for plain, after in zip(times[::2], times[1::2], strict=True)]
        step, cost = statistics.median(times[::2]), statistics.median(costs)
        each = ", ".join(f"{each:.2f}" for each in costs)
        print(f"| {name} | {step:.2f} s | {cost:.2f} s | {each} | {cost / (10 * step):.1%} |")


def _train(rank: int, port: int, flags: list[str], folder: Path) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    torch.set_num_threads(1)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    ends, settle = [], Saver.settle

    def timed(saver: Saver) -> None:
        settle(saver)
        ends.append([time.monotonic(), time.process_time()])

    with patch.object(Saver, "settle", timed):
        megatrain(["pretrain", *flags])
    if rank == 0:
        (folder / "ends").write_text(json.dumps(ends))
