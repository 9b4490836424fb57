"""A rank's activations in one forward and backward pass of a hybrid, unsplit and under each split."""

import argparse
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from megatrain.config.schema import Config
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.kernels.packing import Group
from megatrain.models.hf.architecture import build_model, find_blocks, text_backbone
from megatrain.models.hf.cheap_weights import running_on
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.spec import ModelSpec
from megatrain.parallel.splitting import split_model
from megatrain.planning.live_memory import LiveMemory
from tests.ranks import run_on_ranks

_SIZES: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 768,
    "pad_token_id": None,
}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
_DELTA_RULE = _SIZES | {"num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_RULE |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MAMBA = _SIZES | {"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 32, "chunk_size": 64}
_MAMBA |= {"layers_block_type": ["linear_attention", "mlp"] * 2 + ["full_attention", "mlp"]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
MODELS = {
    "Qwen3.5": ("qwen3_5_text", _DELTA_RULE),
    "Qwen3-Next": ("qwen3_next", _DELTA_RULE | _EXPERTS),
    "Nemotron-H, 8 groups": ("nemotron_h", _MAMBA | {"n_groups": 8}),
    "Nemotron-H, 1 group": ("nemotron_h", _MAMBA | {"n_groups": 1}),
}
_SPLITS = {"Context 4": {"context": 4}, "Context 2, tensor 2": {"context": 2, "tensor": 2}}
_DOCUMENT_ENDS = (0.07, 0.6, 0.71)


def _measure(name: str, mesh: Mesh, tokens: int) -> tuple[int, int]:
    """The bytes that autograd saves, and the most that are alive. Neither has weights or their gradients."""
    model = build_model(AutoConfig.for_model(MODELS[name][0], **MODELS[name][1]))
    forward = LanguageModel(model, ForwardPath("hybrid"))
    spec = ModelSpec(model, find_blocks(text_backbone(model)), lambda _: iter(()), forward=forward)
    forward = split_model(spec, mesh, Config(), torch.float32, check=False).forward
    torch.manual_seed(0)
    weights = {key: 0.02 * torch.randn(p.shape) + (p.ndim == 1) for key, p in model.named_parameters()}
    ids = np.random.default_rng(0).integers(_SIZES["vocab_size"], size=tokens)
    documents = np.split(ids, [int(share * tokens) for share in _DOCUMENT_ENDS])
    packed = forward.pack_groups([Group(each[:1], [each[1:]]) for each in documents], mesh.device)
    memory, saved = LiveMemory(), {}
    memory.ignore(list(weights.values()))

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with running_on(model, weights, mesh.device), memory:
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = forward.next_token_loss(packed)["loss"]
        loss.backward()
    for weight in weights.values():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(saved.values()), memory.peak


def _on_a_rank(tokens: int) -> dict[tuple[str, str], tuple[int, int]]:
    world = join_mesh("cpu")
    meshes = {split: world.split(**degrees) for split, degrees in _SPLITS.items()}
    return {(name, split): _measure(name, mesh, tokens) for name in MODELS for split, mesh in meshes.items()}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens = parser.parse_args(arguments).tokens
    by_rank = run_on_ranks(4, _on_a_rank, tokens, timeout_s=1200)
    columns = [f"{split}: saved | peak" for split in _SPLITS]
    print(
        f"| Model | Unsplit MiB: saved | peak | {' | '.join(columns)} |\n{'|---' * (3 + 2 * len(columns))}|"
    )
    for name in MODELS:
        whole = np.array(_measure(name, Mesh(torch.device("cpu")), tokens))
        shares = [np.max([rank[name, split] for rank in by_rank], 0) / whole for split in _SPLITS]
        cells = [f"{size / 2**20:.0f}" for size in whole] + [f"{each:.3f}" for each in np.concatenate(shares)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
