"""Does RL learn? Held-out accuracy of GRPO and PPO on several seeds, from a model that the SFT stage makes.

The task is to name the largest of four digits. The SFT examples name any one of the four at random, so they
teach the form of an answer, and only the reward says which answer is right.

    OMP_NUM_THREADS=1 python tools/rl_curves.py [--out FOLDER] [--seeds 0 1 2] [--steps N]
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from transformers.utils import logging as transformers_logging

import megatrain
from megatrain.config.loading import nest

HELD_OUT = 200
SHARED = {
    "chat.plain_text": True,
    "device": "cpu",
    "precision": "fp32",
    "log.tensorboard": False,
    "log.every": 10,
}
SFT = {"model.from_scratch": True, "train.max_steps": 120, "train.batch_size": 32, "optim.lr": 3e-3}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {"train.batch_size": 8, "optim.lr": 5e-4},
    "ppo": {"train.batch_size": 32, "optim.lr": 5e-4, "rl.epochs": 2},
}


def write_task(folder: Path) -> None:
    """The data, and a folder with a tokenizer and an architecture."""
    generator = random.Random(0)
    lists = generator.sample(list(itertools.permutations("0123456789", 4)), 2000)
    records = [
        {
            "prompt": f"largest {' '.join(digits)} is",
            "completion": f" {generator.choice(digits)}",
            "answer": max(digits),
        }
        for digits in lists
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"held_out": records[:HELD_OUT], "train": records[HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in part))
    words = ["</s>", "?", "largest", "is", *"0123456789"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "model")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes).save_pretrained(
        folder / "model"
    )


def make_start(folder: Path, seed: int) -> Path:
    return _train("sft", folder, f"sft-{seed}", SFT | {"model.path": str(folder / "model"), "seed": seed})


def learning_curve(folder: Path, start: Path, algorithm: str, seed: int, steps: int) -> dict[int, float]:
    """Held-out accuracy by step. Both ends are measured by plain `transformers`."""
    settings = {
        "model.path": str(start),
        "seed": seed,
        "data.eval": str(folder / "held_out.jsonl"),
        "eval.every": "25%",
        "train.max_steps": steps,
        "rl.algorithm": algorithm,
        "rl.reward": "numeric_answer",
        "rl.max_new_tokens": 2,
    }
    final = _train("rl", folder, f"{algorithm}-{seed}", settings | ALGORITHMS[algorithm])
    lines = map(json.loads, (final.parent / "metrics.jsonl").read_text().splitlines())
    logged = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line}
    return {0: accuracy(folder, start), **logged, steps: accuracy(folder, final)}


def accuracy(folder: Path, model: Path) -> float:
    records = [json.loads(line) for line in (folder / "held_out.jsonl").read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = tokenizer([record["prompt"] for record in records], return_tensors="pt")
    wholes = AutoModelForCausalLM.from_pretrained(model).generate(**prompts, max_new_tokens=2)
    texts = tokenizer.batch_decode(wholes[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(text == record["answer"] for text, record in zip(texts, records, strict=True)) / len(records)


def _train(stage: str, folder: Path, name: str, settings: dict[str, Any]) -> Path:
    explicit = nest(
        SHARED | settings | {"output_dir": str(folder / name), "data.train": str(folder / "train.jsonl")}
    )
    with contextlib.redirect_stdout(io.StringIO()):  # The run's train.log has the same lines.
        outcome = megatrain.train(stage, explicit)
    if outcome.final is None:
        raise SystemExit(f"{name} was stopped at step {outcome.step}")
    return outcome.final


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    transformers_logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        write_task(folder)
        for seed in options.seeds:
            start = make_start(folder, seed)
            for algorithm in ALGORITHMS:
                curve = learning_curve(folder, start, algorithm, seed, options.steps)
                points = "  ".join(f"step {step}: {value:.1%}" for step, value in curve.items())
                print(f"{algorithm:<4} seed {seed}  {points}", flush=True)


if __name__ == "__main__":
    main()
