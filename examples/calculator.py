"""RL with a tool, from nothing and with no network: a tiny model learns when and how to use a calculator.

    python examples/calculator.py [--out runs/calculator] [--seed 0] [RL settings, such as --rl.server URL]

SFT teaches the form from poor examples: most of them guess, and a third of those that call the calculator use
the wrong operator. The reward says to call it every time, and with the right one.
"""

import argparse
import json
import operator
import random
from pathlib import Path
from typing import Any

from transformers import LlamaConfig
from transformers.utils import get_json_schema

import megatrain
from megatrain.cli.main import main as command

SIGNS = {"plus": "+", "minus": "-", "times": "*"}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
HELD_OUT = 200


def calculator(expression: str) -> int:
    """Calculate.

    Args:
        expression: As 2+3
    """
    for sign, operation in OPERATIONS.items():
        left, found, right = expression.partition(sign)
        if found:
            return operation(int(left), int(right))
    raise ValueError("no operator")


def example(generator: random.Random, small: int, large: int) -> dict[str, Any]:
    word = generator.choice(list(SIGNS))
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {large} {word} {small}?"}]
    said = generator.randrange(100)
    if generator.random() < 0.38:
        sign = generator.choice([*OPERATIONS, *SIGNS[word] * 3])
        expression = f"{large}{sign}{small}"
        call = {"name": "calculator", "arguments": {"expression": expression}}
        said = calculator(expression)
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(said)}]
    return {
        "messages": [*messages, {"role": "assistant", "content": f"It is {said}."}],
        # RL puts the schema into every prompt. Here a few suffice, which keeps SFT's rows short.
        "tools": [get_json_schema(calculator)] if generator.random() < 0.15 else None,
        "answer": calculator(f"{large}{SIGNS[word]}{small}"),
    }


def write_task(folder: Path) -> None:
    """The data, and a folder with a tokenizer and an architecture."""
    generator = random.Random(0)
    pairs = [(small, large) for large in range(10, 100) for small in range(10, large)]
    records = [example(generator, *pair) for pair in generator.sample(pairs, len(pairs))]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"held_out": records[:HELD_OUT], "train": records[HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in part))
    lines = [
        json.dumps(record) + " You can call these tools: system <tool_call> </tool_call>"
        for record in records
    ]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines[:500]))
    command(
        [
            "tokenizer",
            "train",
            str(folder / "text.jsonl"),
            "--vocab_size",
            "420",
            "--out",
            str(folder / "model"),
        ]
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"head_dim": 32, "vocab_size": 448}
    LlamaConfig(initializer_range=0.08, bos_token_id=None, eos_token_id=1, **sizes).save_pretrained(
        folder / "model"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    folder = options.out
    if not (folder / "model/config.json").exists():
        write_task(folder)
    shared = {
        "data.train": folder / "train.jsonl",
        "data.seq_len": 256,
        "precision": "fp32",
    }
    sft = {
        "output_dir": folder / "sft",
        "model": {"path": folder / "model", "from_scratch": True},
        "train": {"batch_size": 24, "max_steps": 500},
        "optim.lr": 3e-3,
        "log.every": 50,
    }
    start = megatrain.train("sft", shared, sft)
    if not start.finished:
        return
    rl = {
        "output_dir": folder / f"rl-{options.seed}",
        "model.path": start.final,
        "data.eval": folder / "held_out.jsonl",
        "train": {"batch_size": 8, "max_steps": 20},
        "optim": {"lr": 3e-4, "schedule": "linear"},
        "log.every": 5,
        "rl": {
            "tools": f"{__file__}:calculator",
            "reward": "numeric_answer",
            "max_new_tokens": 48,
            "max_turns": 2,
        },
    }
    # A step at a rate of zero, for the accuracy that RL starts from.
    unchanged = {"output_dir": folder / "before", "optim.lr": 0, "train.max_steps": 1}
    before, after = (
        megatrain.train("rl", shared, rl, unchanged),
        megatrain.train("rl", shared, rl, {"seed": options.seed}, more),
    )
    if after.finished:
        print(f"Held-out accuracy: {before.metrics['eval_reward']:.1%} -> {after.metrics['eval_reward']:.1%}")


if __name__ == "__main__":
    main()
