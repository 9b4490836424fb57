"""How often `generate(use_mtp=True)` accepts a draft after SFT, with its layer trained or carried along."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import megatrain
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.monitor.records import METRICS, read_records

# ERNIE 4.5, since `transformers` finds its prediction layer at any depth.
_ARCHITECTURE = {
    "vocab_size": 520,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_num_shared_experts": 1,
    "moe_intermediate_size": 24,
}
_HELD_OUT, _PROMPTS, _NEW_TOKENS = 64, 16, 32


def acceptance(folder: Path, questions: list[str]) -> float:
    """Each of the model's forward passes gives one token, and one more if it accepts the draft."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    passes: list[None] = []
    model.register_forward_hook(lambda *_: passes.append(None))
    tokens = 0
    for question in questions:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**ids, use_mtp=True, do_sample=False, max_new_tokens=_NEW_TOKENS)
        tokens += output.shape[1] - ids["input_ids"].shape[1]
    return (tokens - len(passes)) / (len(passes) - len(questions))  # A prompt's own pass has no draft.


def compare(text: Path, problems: Path, folder: Path, steps: int, seeds: int) -> None:
    torch.set_num_threads(1)
    records = [json.loads(line) for line in problems.read_text().splitlines()]
    chats = [json.dumps({"prompt": each["question"], "completion": each["answer"]}) for each in records]
    (folder / "eval.jsonl").write_text("\n".join(chats[:_HELD_OUT]))
    (folder / "train.jsonl").write_text("\n".join(chats[_HELD_OUT:]))
    samples = [f"{each['question']} {each['answer']}" for each in records[_HELD_OUT:2000]]
    train_tokenizer([*text.read_text().splitlines(), *samples], folder / "tokenizer", 512)
    AutoConfig.for_model("ernie4_5_moe", **_ARCHITECTURE).save_pretrained(folder / "model")
    shared = {"train.max_steps": steps, "optim.lr": 5e-3, "log.tensorboard": False, "compile": False}
    pretraining = {"model.path": folder / "model", "model.tokenizer": folder / "tokenizer", "mtp.layers": 1}
    pretraining |= {"data.train": text, "data.seq_len": 128, "train.batch_size": 8}
    tuning = {"data.train": folder / "train.jsonl", "data.eval": folder / "eval.jsonl", "train.batch_size": 3}
    print("| Seed | `mtp.weight` in SFT | Drafts accepted | Evaluation loss |\n|---|---|---|---|")
    for seed in range(seeds):
        base = folder / f"base-{seed}"
        with redirect_stdout(sys.stderr):
            megatrain.train("pretrain", shared, pretraining, {"output_dir": base, "seed": seed})
        for weight in (0, 0.3):
            run = folder / f"tuned-{seed}-{weight}"
            with redirect_stdout(sys.stderr):
                own = {"output_dir": run, "seed": seed, "model.path": base, "mtp.weight": weight}
                megatrain.train("sft", shared, tuning, own)
            loss = [each["eval_loss"] for each in read_records(run / METRICS) if "eval_loss" in each][-1]
            share = acceptance(run / "final", [each["question"] for each in records[:_PROMPTS]])
            print(f"| {seed} | {weight} | {share:.0%} | {loss:.3f} |", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to pretrain on")
    parser.add_argument("problems", type=Path, help="JSON lines with a question and an answer, as in GSM8K")
    parser.add_argument("--steps", type=int, default=200, help="of each stage")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        compare(options.text, options.problems, Path(folder), options.steps, options.seeds)
