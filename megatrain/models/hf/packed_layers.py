"""Layers that would take a packed micro-batch for one document: recurrent ones, and Llama 4's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from megatrain.kernels.packing import Packed, to_device
from megatrain.models.extending import extend
from megatrain.models.hf.experts import route_sparsely

# The scans work in chunks of about this many tokens, so lengths within one cost them the same.
_LENGTH_STEP = 64


@dataclass(frozen=True)
class Documents:
    """A micro-batch's documents, in the two forms that a recurrent layer can take."""

    numbers_BT: Tensor
    """Each token's document, for kernels that keep documents apart."""
    bounds: Tensor
    """Each document's start, and the end, for other such kernels."""
    shapes: list[tuple[int, int]]
    """The shapes of batches of documents that are about equally long."""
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
        numbers = place(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None])
        bounds = place(np.r_[0, ends].astype(np.int32))
        firsts = np.unique(tokens, return_index=True)[1]
        return cls(numbers, bounds, [batch.shape for batch in batches], place(tokens), place(firsts))


def recurrent_layers(module: nn.Module) -> list[nn.Module]:
    """Mamba's mixers, gated delta rules and short convolutions: each has a convolution within channels."""
    return [
        inner
        for inner in module.modules()
        if any(isinstance(each, nn.Conv1d) and each.groups == each.in_channels for each in inner.children())
    ]


def prepare_for_packing(backbone: nn.Module) -> None:
    """The layers run as before where the model isn't called with `documents`, or with our attention."""
    for block in backbone.modules():
        if not isinstance(block, GradientCheckpointingLayer) or isinstance(block, _Hybrid | _Llama4):
            continue
        if layers := recurrent_layers(block):
            extend(block, _Hybrid, current=[None])
            for layer in layers:
                extend(layer, Recurrent, current=block.current)
        elif hasattr(getattr(block, "self_attn", None), "attn_temperature_tuning"):
            extend(block, _Llama4)
            if block.is_moe_layer:
                route_sparsely(block.feed_forward)


class _Hybrid(nn.Module):
    """A block takes the documents, since not all hand their arguments on, and backward may run it again."""

    current: list[Documents | None]

    def forward(self, *args: Any, documents: Documents | None = None, **kwargs: Any) -> Any:
        self.current[0] = documents
        return super().forward(*args, **kwargs)


class Recurrent(nn.Module):
    """A recurrent layer that keeps documents apart, and never skips a change to its linear layers."""

    current: Sequence[Documents | None] = (None,)
    bounds_argument: str | None = None
    """The name under which its kernels take the documents' bounds. Without one, it runs on each by itself."""

    @property
    def training(self) -> bool:
        """Mamba in training hands its layers' bare weights to one kernel, and calls none of them."""
        return vars(self)["training"] and all(map(_is_bare, self.children()))

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.on_documents(super().forward, hidden_states, *args, **kwargs)

    def on_documents(self, own: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call the layer's forward pass, or a part of it, so that each document starts from no state."""
        if (documents := self.current[0]) is None:
            return own(hidden_states, *args, **kwargs)
        if self.bounds_argument:
            bounds = {"seq_idx": documents.numbers_BT, self.bounds_argument: documents.bounds}
            return own(hidden_states, *args, **kwargs | bounds)
        return _by_document(lambda batch: own(batch, *args, **kwargs), hidden_states, documents)


def _is_bare(layer: nn.Module) -> bool:
    """Whether a layer does only what its weight says: it has no adapter, other number format or hook."""
    is_changed = hasattr(layer, "in_features") and (type(layer) is not nn.Linear or "forward" in vars(layer))
    return not (is_changed or layer._forward_hooks or layer._forward_pre_hooks)


@torch.compiler.disable  # It would be compiled anew for every arrangement of documents.
def _by_document(run: Callable[[Tensor], Tensor], hidden_BTE: Tensor, documents: Documents) -> Tensor:
    shapes = documents.shapes
    batches = hidden_BTE[0].index_select(0, documents.to_batches).split([rows * n for rows, n in shapes])
    outputs = [
        run(each.unflatten(0, shape)).flatten(0, 1) for each, shape in zip(batches, shapes, strict=True)
    ]
    return torch.cat(outputs).index_select(0, documents.from_batches_T)[None]


class _Llama4(nn.Module):
    """Llama 4 leaves its chunks to the mask, and scales queries by their place in the whole input."""

    self_attn: Any

    def forward(self, *args: Any, position_ids: Tensor, **kwargs: Any) -> Any:
        attention = self.self_attn

        def scale(positions: Tensor) -> Tensor:
            return torch.log1p((positions + 1) // attention.floor_scale) * attention.attn_scale + 1

        if "attention_layout" in kwargs:
            kwargs["is_chunked"] = attention.config.layer_types[attention.layer_idx] == "chunked_attention"
            if attention.attn_temperature_tuning and not attention.use_rope:
                places = torch.arange(position_ids.shape[1], device=position_ids.device)
                kwargs["query_scales_T"] = scale(position_ids[0]) / scale(places)
        return super().forward(*args, position_ids=position_ids, **kwargs)
