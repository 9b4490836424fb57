"""What the soaks share: a tiny run on forked ranks, and comparing two of them."""

import json
import multiprocessing
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main as megatrain
from megatrain.data.tokenizer.training import train_tokenizer

_PATIENCE_S = 600
_LAST_RECORDS_BYTES = 4096
VOCABULARY = 384
_COMPARED = ("step", "loss", "batch_hash", "eval_loss")
# The schedule doesn't depend on the run's length, which is known only after the last kill.
_SETTINGS = """--device cpu --precision fp32 --data.seq_len 64 --train.batch_size 6 --log.every 1
--optim.schedule inverse_sqrt --optim.warmup 5 --optim.lr 3e-3 --checkpoint.every 3 --checkpoint.keep 2
--eval.every 7 --eval.max_batches 1 --log.tensorboard false --model.resize_embeddings true"""


def make_inputs(folder: Path, dropout: float) -> list[str]:
    """A corpus so small that a run crosses epochs, with some long documents; a tokenizer and a model."""
    generator, corpus, model = random.Random(0), folder / "corpus.jsonl", folder / "model"
    words = ["".join(generator.choices("abcdefgh", k=generator.randint(2, 6))) for _ in range(200)]
    texts = [
        " ".join(generator.choices(words, k=generator.randint(1, 40 if n % 50 else 900))) for n in range(200)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    # In a child, because a process that has started the tokenizer's threads isn't safe to fork.
    if not (model / "config.json").exists():
        start(train_tokenizer, texts, model, VOCABULARY).join()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaConfig(vocab_size=VOCABULARY, attention_dropout=dropout, **sizes).save_pretrained(model)
    inputs = ["--model.path", str(model), "--data.train", str(corpus), "--data.eval", str(corpus)]
    return [*inputs, "--data.train_on_eval", "true", *_SETTINGS.split()]


class Run:
    def __init__(self, folder: Path, flags: list[str], ranks: int) -> None:
        self.folder, self._flags, self.ranks = folder, [*flags, "--output_dir", str(folder)], ranks
        self.layout: list[str] = []
        self._output, self.imports = folder.with_suffix(".output"), folder.with_suffix(".imports")

    def kill_at(self, moment: str, victims: list[int], generator: random.Random) -> None:
        """Ranks that aren't victims have to notice and end by themselves."""
        target, delay = self.step() + generator.randint(1, 5), generator.random()
        with self._launched(steps=10**6) as ranks:
            if moment == "start-up":
                time.sleep(delay)
                victims = list(range(self.ranks))  # A rank that hasn't met the others waits for the timeout.
            else:
                self._await(lambda: self.step() >= target, ranks)
                if moment == "save":
                    self._await(self.unfinished_saves, ranks, pause_s=0.003)
                time.sleep(delay * (0.01 if moment == "save" else 0.1))
            self._await(lambda: True, ranks)
            for victim in victims:
                ranks[victim].kill()
            self._join(ranks)

    def finish(self, steps: int) -> None:
        with self._launched(steps) as ranks:
            if any(self._join(ranks)):
                raise SystemExit(f"FAILED: the run didn't finish; see {self._output}")

    def command(self, steps: int) -> list[str]:
        return ["pretrain", *self._flags, *self.layout, "--train.max_steps", str(steps), "--compile", "false"]

    def records(self, last_bytes: int = sys.maxsize) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), open(self.folder / "metrics.jsonl", "rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
            return list(map(json.loads, file.read().split(b"\n")[start > 0 : -1]))
        return []

    def step(self) -> int:
        return max((record["step"] for record in self.records(_LAST_RECORDS_BYTES)), default=0)

    def unfinished_saves(self) -> list[Path]:
        return list(self.folder.glob("checkpoints/*.saving-*"))

    @contextmanager
    def _launched(self, steps: int) -> Iterator[list[BaseProcess]]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ranks = [start(self._train, rank, port, steps) for rank in range(self.ranks)]
        try:
            yield ranks
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()

    def _train(self, rank: int, port: int, steps: int) -> None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(self.ranks))
        torch.set_num_threads(1)
        output = os.open(self._output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(output, 1)
        os.dup2(output, 2)
        megatrain(self.command(steps))
        if rank == 0:
            self.imports.write_text("\n".join(list(sys.modules)))

    def _await(
        self, condition: Callable[[], object], ranks: list[BaseProcess], pause_s: float = 0.02
    ) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while all(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if condition():
                return
            time.sleep(pause_s)
        raise SystemExit(f"FAILED: the run ended or hung by itself; see {self._output}")

    def _join(self, ranks: list[BaseProcess]) -> list[int | None]:
        for rank in ranks:
            rank.join(_PATIENCE_S)
            if rank.is_alive():
                raise SystemExit(f"FAILED: a rank doesn't end; see {self._output}")
        return [rank.exitcode for rank in ranks]


def start(function: Callable[..., object], *arguments: object) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def differences(*runs: Run, unevaluated: Container[int] = ()) -> list[str]:
    """`unevaluated` has the steps whose evaluation a signal has cut short."""
    ours, theirs = (Checkpoint.open(run.folder) for run in runs)
    differing = [key for key in theirs.shapes if not torch.equal(ours.read(key), theirs.read(key))]
    kept = (
        [each for each in run.records() if "loss" in each or each["step"] not in unevaluated] for run in runs
    )
    records = [[[record.get(key) for key in _COMPARED] for record in some] for some in kept]
    exports = [[path.read_bytes() for path in sorted(run.folder.glob("final/*.safetensors"))] for run in runs]
    return differing + ["metrics.jsonl"] * (records[0] != records[1]) + ["final"] * (exports[0] != exports[1])
