"""Muon against AdamW: a small Llama on a text file, at four learning rates each."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

import megatrain
from megatrain.data.tokenizer.training import train_tokenizer

RATES = (0.001, 0.002, 0.005, 0.012)


def prepare(corpus: Path, folder: Path) -> dict[str, Any]:
    """The last twentieth of the lines is for evaluation."""
    lines = corpus.read_text().splitlines(keepends=True)
    cut = len(lines) * 19 // 20
    (folder / "train.txt").write_text("".join(lines[:cut]))
    (folder / "eval.txt").write_text("".join(lines[cut:]))
    train_tokenizer(lines[:cut], folder / "tokenizer", 1024)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 3}
    LlamaConfig(vocab_size=1024, tie_word_embeddings=True, **sizes).save_pretrained(folder / "model")
    return {
        "model": {"path": folder / "model", "tokenizer": folder / "tokenizer"},
        "data": {"train": folder / "train.txt", "eval": folder / "eval.txt", "seq_len": 128},
        "train": {"batch_size": 16, "max_steps": 200},
        "optim": {"warmup": 20},
        "eval": {"every": 100},
        "log": {"every": 100, "tensorboard": False},
        "compile": False,
    }


def compare(corpus: Path, folder: Path) -> None:
    torch.set_num_threads(1)
    settings = prepare(corpus, folder)
    for name in ("adamw", "muon"):
        for rate in RATES:
            run, began = folder / f"{name}-{rate}", time.process_time()
            megatrain.train("pretrain", settings, {"output_dir": run, "optim.name": name, "optim.lr": rate})
            lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            losses = [f"{line['eval_loss']:.3f}" for line in lines if "eval_loss" in line]
            print(
                f"| {name} | {rate} | {' | '.join(losses)} | {time.process_time() - began:.1f} |", flush=True
            )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    corpus = parser.parse_args(arguments).text
    with tempfile.TemporaryDirectory() as folder:
        compare(corpus, Path(folder))
