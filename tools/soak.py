"""Kills a run with SIGKILL again and again, and checks that it ends as the unbroken run does."""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main as megatrain
from megatrain.config.loading import build_config
from megatrain.data.tokenizer.training import train_tokenizer

_MOMENTS = ("start-up", "step", "save", "step", "save")
_PATIENCE_S = 600
_KILLS_WORTH_A_REHEARSAL = 10
_LAST_RECORDS_BYTES = 4096
_VOCABULARY = 384
_COMPARED = ("step", "loss", "batch_hash", "eval_loss")
# The schedule doesn't depend on the run's length, which is known only after the last kill.
_SETTINGS = """--device cpu --precision fp32 --data.seq_len 64 --train.batch_size 6 --log.every 1
--optim.schedule inverse_sqrt --optim.warmup 5 --optim.lr 3e-3 --checkpoint.every 3 --checkpoint.keep 2
--eval.every 7 --eval.max_batches 1 --log.tensorboard false --model.resize_embeddings true"""


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    # Ranks are forked from this process, so that fifty starts don't pay for the imports fifty times.
    for module in ("megatrain.running.run", "megatrain.tasks.pretrain", "megatrain.engines.fsdp"):
        importlib.import_module(module)
    importlib.import_module("transformers.models.llama.modeling_llama")
    if options.ds_config or options.vary:
        importlib.import_module("deepspeed")
    folder = Path(options.folder or tempfile.mkdtemp(prefix="megatrain-soak-"))
    flags = make_inputs(folder, 0 if options.vary else 0.1) + (
        ["--ds_config", options.ds_config] if options.ds_config else []
    )
    if options.kills >= _KILLS_WORTH_A_REHEARSAL:
        _warm_up(_Run(folder / "rehearsal", flags, 2), options.vary)
    gc.freeze()
    killed = _Run(folder / "killed", flags, options.ranks)
    unbroken = _Run(folder / "unbroken", flags, 1 if options.vary else options.ranks)
    generator, began, in_saves = random.Random(options.seed), time.monotonic(), 0
    for number in range(1, options.kills + 1):
        moment = generator.choice(_MOMENTS)
        if options.vary:
            killed.ranks, killed.layout = _random_layout(options.ranks, generator)
        victims = generator.choice([range(killed.ranks), [generator.randrange(killed.ranks)]])
        killed.kill_at(moment, list(victims), generator)
        in_saves += bool(killed.unfinished_saves())
        where = " ".join([f"ranks {list(victims)} of {killed.ranks}", *killed.layout])
        print(f"kill {number}: {where} in a {moment}, after step {killed.step()}", flush=True)
        if options.minutes and time.monotonic() - began > 60 * options.minutes:
            break
    seconds, steps = time.monotonic() - began, killed.step() + 5
    killed.finish(steps)
    unbroken.finish(steps)
    if differing := (_other_batches if options.vary else _differences)(killed, unbroken):
        raise SystemExit(f"FAILED: the runs in {folder} differ in {', '.join(differing[:8])}")
    same = "every batch_hash equals the unbroken run's, and every loss is within 1e-3"
    if not options.vary:
        same = "the weights, moments, losses and batches equal the unbroken run's bit for bit"
    print(
        f"{number} kills in {seconds:.0f} s, of which {in_saves} left a save unfinished. "
        f"After {steps} steps {same}. The runs are in {folder}"
    )


def _warm_up(run: "_Run", both_engines: bool) -> None:
    """Does once what every rank would do at its start. A short run tells which modules it imports."""
    layouts = [["--parallel.tensor", "2"], ["--ds_config", "zero3.json"]] if both_engines else [[]]
    for steps, run.layout in enumerate(layouts, 1):
        run.finish(steps)
        for module in run.imports.read_text().split():
            with suppress(ImportError):  # Some are made at run time.
                importlib.import_module(module)
    get_checkpoint_conversion_mapping("llama")
    build_config()


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--minutes", type=float, help="after so long, stop killing and compare")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="seeds the moments and the victims")
    parser.add_argument("--ds_config", help="run on DeepSpeed instead of FSDP")
    parser.add_argument(
        "--vary", action="store_true", help="a random engine, split and count, up to --ranks, at each start"
    )
    parser.add_argument("--folder", help="a new folder for the runs; a temporary one by default")
    options = parser.parse_args(arguments)
    if options.kills < 1 or options.ranks < 1:
        parser.error("--kills and --ranks must be at least 1")
    if options.vary and options.ds_config:
        parser.error("--vary picks the engine itself; drop --ds_config")
    if options.folder and os.path.exists(options.folder):
        parser.error(f"{options.folder} exists; give a new folder")
    return options


def _random_layout(most_ranks: int, generator: random.Random) -> tuple[int, list[str]]:
    ranks, stage = generator.randint(1, most_ranks), generator.choice([None, None, None, 0, 1, 2, 3])
    flags, left = [] if stage is None else ["--ds_config", f"zero{stage}.json"], ranks
    for split in generator.sample(["context", "tensor", "pipeline"], 3):
        if left % 2 == 0 and generator.random() < 0.4 and (stage is None or split != "pipeline"):
            flags, left = [*flags, f"--parallel.{split}", "2"], left // 2
    return ranks, flags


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
    trainer = start(train_tokenizer, texts, model, _VOCABULARY)
    trainer.join()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaConfig(vocab_size=_VOCABULARY, attention_dropout=dropout, **sizes).save_pretrained(model)
    inputs = ["--model.path", str(model), "--data.train", str(corpus), "--data.eval", str(corpus)]
    return [*inputs, "--data.train_on_eval", "true", *_SETTINGS.split()]


class _Run:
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
        megatrain(
            ["pretrain", *self._flags, *self.layout, "--train.max_steps", str(steps), "--compile", "false"]
        )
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


def _differences(*runs: _Run) -> list[str]:
    ours, theirs = (Checkpoint.open(run.folder) for run in runs)
    differing = [key for key in theirs.shapes if not torch.equal(ours.read(key), theirs.read(key))]
    records = [[[record.get(key) for key in _COMPARED] for record in run.records()] for run in runs]
    exports = [(run.folder / "final" / "model.safetensors").read_bytes() for run in runs]
    return differing + ["metrics.jsonl"] * (records[0] != records[1]) + ["final"] * (exports[0] != exports[1])


def _other_batches(*runs: _Run) -> list[str]:
    ours, theirs = ([record for record in run.records() if "loss" in record] for run in runs)
    pairs = list(zip(ours, theirs, strict=False))
    batches = [one["step"] for one, other in pairs if one["batch_hash"] != other["batch_hash"]]
    losses = [one["step"] for one, other in pairs if not abs(one["loss"] - other["loss"]) < 1e-3]
    return (
        ["the number of steps"] * (len(ours) != len(theirs))
        + [f"the batch of step {step}" for step in batches]
        + [f"the loss of step {step}" for step in losses]
    )


if __name__ == "__main__":
    main()
