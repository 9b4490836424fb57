"""The in-process sampler with and without refills and CUDA graphs. It needs no network.

The model has SmolLM2-135M's sizes and random weights, so each token is as likely as any other to be the last.
"""

import argparse
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from megatrain.engines.precision import has_bf16
from megatrain.inference import decoders, graphs
from megatrain.inference.interface import Request, SamplingRules
from megatrain.inference.samplers import sample_plain
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import LanguageModel
from tools.benchmarks.trial import DEVICE

_SIZES = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_GROUP_SIZE, _BATCHES = 4, 4


def main(arguments: list[str]) -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max_sequences", type=int, default=256 if on_gpu else 16)
    parser.add_argument("--mean_length", type=int, default=128 if on_gpu else 24)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    config = LlamaConfig(**_SIZES, num_attention_heads=9, num_key_value_heads=3)
    path = choose_path(config, build_model, DEVICE)
    plain = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    )
    model = LanguageModel(plain.to(DEVICE).eval(), path)
    count = _BATCHES * options.max_sequences // _GROUP_SIZE
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(count, 64))
    requests = [
        Request(each, range(n * _GROUP_SIZE, (n + 1) * _GROUP_SIZE)) for n, each in enumerate(prompts)
    ]
    rules = SamplingRules(6 * options.mean_length, tuple(range(0, config.vocab_size, options.mean_length)))
    sample_plain(model, requests[:1], SamplingRules(4), DEVICE, options.max_sequences)
    sides: dict[str, AbstractContextManager[Any]] = {
        "As it is": nullcontext(),
        "No refills": patch.object(decoders, "_MOST_CACHES", 1),
    }
    if on_gpu:
        sides["No graphs"] = patch.dict(graphs.CAPTURES, clear=True)
    print("| Sampler | Tokens/s |\n|---|---|")
    for name, change in list(sides.items()) * options.repeats:
        with change:
            began = time.perf_counter()
            groups = sample_plain(model, requests, rules, DEVICE, options.max_sequences)
        tokens = sum(len(each.ids) for group in groups for each in group)
        print(f"| {name} | {tokens / (time.perf_counter() - began):,.0f} |", flush=True)
