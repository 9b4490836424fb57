"""Tiny pipelines, and a launcher that forks their ranks."""

import yaml

from megatrain.cli.main import main
from megatrain.workflows.definition import read_pipeline
from megatrain.workflows.running import run_pipeline
from tests.ranks import started_ranks


class ForkingLauncher:
    """Runs the real command without the seconds that a new interpreter takes."""

    def __init__(self):
        self.signal, self.launched = None, []

    def run(self, words, ranks, launcher):
        self.launched.append(words[1])
        with started_ranks(ranks, main, words[1:]) as (processes, folder):
            for process in processes:
                process.join(200)
            print((folder / "0.output").read_text())
            return max(process.exitcode for process in processes)


def whole_pipeline(assets):
    """Each stage's entry, by name."""
    text, chats, pairs = (str(assets / f"{name}.jsonl") for name in ("text", "chats", "pairs"))
    return {
        "tokenizer": {"data.train": text, "vocab_size": 320},
        "pretrain": {
            "ranks": 2,
            "ds_config": "zero3.json",
            "model.path": str(assets / "llama"),
            "data.train": text,
        },
        "sft": {"data.train": chats},
        "dpo": {"data.train": pairs},
        "reward": {"data.train": pairs},
        "rl": {"data.train": chats, "rl": {"group_size": 2, "max_new_tokens": 3}},
    }


def write_pipeline(folder, entries, **top):
    shared = {
        "device": "cpu",
        "precision": "fp32",
        "data.seq_len": 96,
        "log.tensorboard": False,
        "log.every": 1,
    }
    shared |= {"train": {"batch_size": 3, "max_steps": 2}, "optim": {"lr": 1e-3, "warmup": 0}}
    content = {
        "output_dir": str(folder / "out"),
        "shared": shared | top.pop("shared", {}),
        "stages": [{"stage": name, "name": name} | entry for name, entry in entries.items()],
    }
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(content | top, sort_keys=False))
    return folder / "pipeline.yaml"


def run(folder, entries, **options):
    """The kinds of the stages that it launched."""
    launcher = ForkingLauncher()
    run_pipeline(read_pipeline(write_pipeline(folder, entries)), launcher, **options)
    return launcher.launched
