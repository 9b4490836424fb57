"""The balancing rules: a small DeepSeek-V3 on a text file, with three seeds each."""

import argparse
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

import megatrain
from megatrain.monitor.records import METRICS, read_records
from tools.benchmarks.text_run import prepare

RULES: dict[str, dict[str, Any]] = {
    "none": {"balance": "none"},
    "row": {"balance": "row"},
    "batch": {"balance": "batch"},
    "bias": {"balance": "bias"},
    "bias, rate 0.01": {"balance": "bias", "bias_rate": 0.01},
}
_ARCHITECTURE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
_LAST_LOGGED = 5


def compare(corpus: Path, folder: Path, rules: list[str], steps: int) -> None:
    torch.set_num_threads(1)
    settings = prepare(corpus, folder)
    AutoConfig.for_model("deepseek_v3", **_ARCHITECTURE).save_pretrained(folder / "model")
    changes = {"train.max_steps": steps, "train.batch_size": 8, "optim.lr": 3e-3, "log.every": 5}
    changes |= {"eval.every": steps, "mtp.layers": 0}
    print("| Rule | Evaluation loss | `expert_load` | `idle_experts` |\n|---|---|---|---|")
    for name in rules:
        by_seed = []
        for seed in range(3):
            run = folder / f"{name}-{seed}"
            with redirect_stdout(sys.stderr):
                own = {"output_dir": run, "seed": seed, "moe": RULES[name]}
                megatrain.train("pretrain", settings, changes | own)
            by_seed.append(list(read_records(run / METRICS)))
        cells = [
            ", ".join(f"{_last(records, key):.{digits}f}" for records in by_seed)
            for key, digits in (("eval_loss", 3), ("expert_load", 2), ("idle_experts", 2))
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _last(records: list[dict[str, Any]], key: str) -> float:
    return statistics.mean([record[key] for record in records if key in record][-_LAST_LOGGED:])


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        compare(options.text, Path(folder), options.rules, options.steps)
