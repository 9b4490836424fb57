"""The settings of a short run of a small Llama on a text file."""

from pathlib import Path
from typing import Any

from transformers import LlamaConfig

from megatrain.data.tokenizer.training import train_tokenizer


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
