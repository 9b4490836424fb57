"""Layers that would take a packed micro-batch for one document: recurrent ones, and Llama 4's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from megatrain.kernels.packing import Packed, to_device
from megatrain.models.hf.experts import route_sparsely

# The scans work in chunks of about this many tokens, so lengths within one cost them the same.
_LENGTH_STEP = 64


@dataclass(frozen=True)
class Documents:
    """A micro-batch's documents, in the two forms that a recurrent layer can take."""

    kernel_arguments: dict[str, Tensor]
    shapes: list[tuple[int, int]]
    """Of batches of documents that are about equally long."""
    to_batches: Tensor
    """The token at each place of those batches. A shorter document repeats its last."""
    from_batches_T: Tensor

    @classmethod
    def of(cls, packed: Packed) -> "Documents":
        starts, ends = np.array([segment[:2] for segment in packed.segments]).T
        lengths, place = ends - starts, partial(to_device, device=packed.input_ids_T.device)
        steps = (lengths - 1) // _LENGTH_STEP
        batches = [
            np.minimum(starts[some, None] + np.arange(lengths[some].max()), ends[some, None] - 1)
            for some in (steps == step for step in np.unique(steps))
        ]
        tokens = np.concatenate([batch.ravel() for batch in batches])
        arguments = {
            "seq_idx": place(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]),
            "cu_seq_lens_q": place(np.r_[0, ends].astype(np.int32)),
        }
        firsts = np.unique(tokens, return_index=True)[1]
        return cls(arguments, [batch.shape for batch in batches], place(tokens), place(firsts))


def recurrent_layers(module: nn.Module) -> list[nn.Module]:
    """Mamba's mixers, gated delta rules and short convolutions: each has a convolution within channels."""
    return [
        inner
        for inner in module.modules()
        if any(isinstance(each, nn.Conv1d) and each.groups == each.in_channels for each in inner.children())
    ]


def prepare_for_packing(backbone: nn.Module) -> None:
    """They still run as they did where the model isn't called with `documents`, or with our attention."""
    for block in backbone.modules():
        if isinstance(block, GradientCheckpointingLayer) and not hasattr(block, "takes_packing"):
            block.takes_packing = True
            if layers := recurrent_layers(block):
                _keep_documents_apart(block, layers)
            elif hasattr(getattr(block, "self_attn", None), "attn_temperature_tuning"):
                _hand_on_positions(block)
                if block.is_moe_layer:
                    route_sparsely(block.feed_forward)


def _keep_documents_apart(block: nn.Module, layers: list[nn.Module]) -> None:
    """The block takes them, since not every block hands its arguments on, and backward may run it again."""
    forward, current = block.forward, [None]

    def block_forward(*args: Any, documents: Any = None, **kwargs: Any) -> Any:
        current[0] = documents
        return forward(*args, **kwargs)

    def layer_forward(layer: nn.Module, own: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (documents := current[0]) is None:
            return own(hidden_states, *args, **kwargs)
        if has_kernels(layer, hidden_states.device):
            return own(hidden_states, *args, **kwargs | documents.kernel_arguments)
        return _by_document(lambda batch: own(batch, *args, **kwargs), hidden_states, documents)

    block.forward = block_forward
    for layer in layers:
        layer.forward = partial(layer_forward, layer, layer.forward)


@torch.compiler.disable  # It would be compiled anew for every arrangement of documents.
def _by_document(run: Callable[[Tensor], Tensor], hidden_BTE: Tensor, documents: Documents) -> Tensor:
    shapes = documents.shapes
    batches = hidden_BTE[0].index_select(0, documents.to_batches).split([rows * n for rows, n in shapes])
    outputs = [
        run(each.unflatten(0, shape)).flatten(0, 1) for each, shape in zip(batches, shapes, strict=True)
    ]
    return torch.cat(outputs).index_select(0, documents.from_batches_T)[None]


def has_kernels(layer: nn.Module, device: torch.device) -> bool:
    """Those that `transformers` calls where they are installed, and that know where documents start."""
    if device.type != "cuda" or hasattr(layer, "dt_proj"):  # The first Mamba's scan doesn't.
        return False
    scan = "mamba_ssm" if hasattr(layer, "D") else "fla" if hasattr(layer, "A_log") else "causal_conv1d"
    return _is_installed("causal_conv1d") and _is_installed(scan)


@torch.compiler.assume_constant_result
@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _hand_on_positions(block: Any) -> None:
    """Llama 4 leaves its chunks to the mask, and scales queries by their place in the whole input."""
    forward, attention = block.forward, block.self_attn
    config = attention.config
    is_chunked = config.layer_types[attention.layer_idx] == "chunked_attention"

    def scale(positions: Tensor) -> Tensor:
        return torch.log1p((positions + 1) // attention.floor_scale) * attention.attn_scale + 1

    def block_forward(*args: Any, position_ids: Tensor, **kwargs: Any) -> Any:
        if "attention_layout" in kwargs:
            kwargs["is_chunked"] = is_chunked
            if attention.attn_temperature_tuning and not attention.use_rope:
                places = torch.arange(position_ids.shape[1], device=position_ids.device)
                kwargs["query_scales_T"] = scale(position_ids[0]) / scale(places)
        return forward(*args, position_ids=position_ids, **kwargs)

    block.forward = block_forward
