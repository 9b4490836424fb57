"""Models that take images: their towers, and what their forward pass takes beside packed text."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from megatrain.kernels.packing import Image, Packed
from megatrain.models.hf.architecture import base_model, text_backbone

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_PROJECTOR_IN_THE_ENCODER = "merger"
INNER_TOWER = re.compile(r".*\.(image|visual|vision|audio)_.*")


def frozen_towers(model: PreTrainedModel, trained: str) -> re.Pattern[str] | None:
    """It matches the modules and parameters beside the decoder that `images.tower` leaves frozen."""
    backbone, decoder, encoder = base_model(model), text_backbone(model), model.get_encoder("image")
    if decoder is backbone:
        return None
    paths = {module: path for path, module in model.named_modules()}
    frozen = []
    for name, part in backbone.named_children():
        if part is decoder:
            continue
        if trained == "frozen" or "audio" in name:
            frozen.append(re.escape(paths[part]) + r"(\..*)?")
        elif trained == "projector" and part is encoder:
            frozen.append(re.escape(paths[part]) + rf"(?!.*{_PROJECTOR_IN_THE_ENCODER})(\..*)?")
    return re.compile("|".join(frozen) or "(?!)")


def inner_towers(model: PreTrainedModel) -> re.Pattern[str] | None:
    """It matches the encoders that a few models, such as GIT, keep inside their decoder."""
    has_encoders = any(re.match("vision|audio", name) for name in model.config.sub_configs)
    return INNER_TOWER if has_encoders and text_backbone(model) is base_model(model) else None


def tower_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    return set(base_model(model).parameters()) - set(text_backbone(model).parameters())


def image_inputs(model: PreTrainedModel, images: Sequence[Image], ids_BT: Tensor) -> dict[str, Tensor]:
    """The images as one batch, padded with zeros as a processor pads them, and which tokens are theirs."""
    dtype, inputs = model.get_input_embeddings().weight.dtype, {}
    for name, first in images[0].inputs.items():
        parts = [image.inputs[name].to(ids_BT.device) for image in images]
        inputs[name] = _joined([part.to(dtype) for part in parts] if first.is_floating_point() else parts)
    taken = inspect.signature(base_model(model).forward).parameters
    if key := next((key for key in _TOKEN_TYPES if key in taken), None):
        inputs[key] = (ids_BT == model.config.image_token_id).long()
    return inputs


def _joined(parts: list[Tensor]) -> Tensor:
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        missing = [most - size for most, size in zip(widest, part.shape[1:], strict=True)]
        return F.pad(part, [side for each in missing[::-1] for side in (0, each)]) if any(missing) else part

    return torch.cat([padded(part) for part in parts])


def packed_positions(backbone: Any, packed: Packed, inputs: dict[str, Any]) -> Tensor:
    """The places in the text, and then each document's own on each axis, if positions have several."""
    if not hasattr(backbone, "get_rope_index"):
        return inputs["position_ids"]
    taken = inspect.signature(backbone.get_rope_index).parameters
    on_host = {key: value.cpu() for key, value in inputs.items() if key in taken}
    # All documents as one, since a document's positions only shift with its start.
    running_AT = backbone.get_rope_index(**on_host)[0][:, 0]
    own_AT = torch.empty_like(running_AT)
    for start, end, _, prefix_end in packed.segments:
        first = own_AT[:, prefix_end - 1].max() + 1 if prefix_end else 0
        own_AT[:, start:end] = running_AT[:, start:end] - running_AT[0, start] + first
    return torch.cat([inputs["position_ids"], own_AT.to(packed.input_ids_T.device)])[:, None]
