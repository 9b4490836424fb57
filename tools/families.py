"""The manual's table of the main families: their path, how their memory grows, and the splits they take."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from megatrain.config.schema import Config
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from megatrain.kernels.packing import Group
from megatrain.models.hf.architecture import build_model, find_blocks, text_backbone
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.spec import ModelSpec
from megatrain.parallel.splitting import split_model
from megatrain.planning.live_memory import LiveMemory
from tests.ranks import run_on_ranks
from tools.shrinking import shrunken_config

MAIN_FAMILIES = (
    *(
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "phi3",
        "olmo3",
        "smollm3",
    ),
    *("mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss", "llama4_text"),
    *("qwen3_next", "qwen3_5_text", "nemotron_h", "jamba", "bamba", "falcon_h1", "granitemoehybrid"),
)
_SPLITS = ("context", "tensor", "pipeline", "expert")
_LENGTHS = (256, 1024)
_CPU = torch.device("cpu")


def print_splits(names: Sequence[str]) -> None:
    print(f"| `model_type` | Path | Memory | {' | '.join(map(str.title, _SPLITS))} |\n{'|---' * 7}|")
    for name in names:
        print(f"| `{name}` | {' | '.join(run_on_ranks(2, _cells, name, timeout_s=600)[0])} |", flush=True)


def _cells(name: str) -> list[str]:
    config, mesh = shrunken_config(name), join_mesh("cpu")
    path, cells = choose_path(config, build_model, _CPU), []
    for axis in _SPLITS:
        model = build_model(config)
        spec = ModelSpec(
            model, find_blocks(text_backbone(model)), lambda _: iter(()), forward=LanguageModel(model, path)
        )
        try:
            split_model(spec, mesh.split(**{axis: 2}), Config(), torch.float32)
            cells.append("" if axis == "expert" and not find_mixtures(model) else "yes")
        except UserError:
            cells.append("no")
    growth = _memory_growth(config, path) if mesh.world.is_first else 0
    return ["fast" if path.is_fast else "slower", f"{growth:.1f}×", *cells]


def _memory_growth(config: PreTrainedConfig, path: ForwardPath) -> float:
    """Of what a forward pass holds for backward, on one document of each length."""
    model, peaks = LanguageModel(AutoModelForCausalLM.from_config(config), path), []
    for length in _LENGTHS:
        ids, memory = np.arange(length) % 100, LiveMemory()
        memory.ignore(list(model.model.parameters()))
        with memory:
            model.log_probs(model.pack_groups([Group(ids[:1], [ids[1:]])], _CPU))
        peaks.append(memory.peak)
    return peaks[1] / peaks[0]
