"""More layers. A new one copies an earlier one, but adds nothing to the residual stream at first."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.errors import UserError
from megatrain.growing.proof import CPU, are_same, logits_of, with_short_windows
from megatrain.growing.stored import NUMBERED, CannotGrow, Reads, Stored
from megatrain.models.hf.architecture import find_blocks, text_backbone
from megatrain.models.hf.cheap_weights import cheap_weights
from megatrain.models.hf.roles import find_roles

_ABOUT_LAYERS = re.compile(r"layer|block|pattern|_idxs")
_NOT_ABOUT_LAYERS = re.compile(r"^mtp_|token|^vision_|^architectures")
_LAST_LAYER_KEYS = ("moe_layer_end_index",)
_LONGEST_OTHER_LIST = 8


class Layer(NamedTuple):
    """A layer of the grown model."""

    origin: int
    is_new: bool = False


def deepened(stored: Stored, count: int) -> Stored:
    probe, blocks = with_short_windows(stored), _block_names(stored.model)
    if len(blocks) != getattr(stored.config.get_text_config(), "num_hidden_layers", None):
        raise CannotGrow("its layers aren't one list of separate blocks")
    if count <= len(blocks):
        raise UserError(f"--layers is the new total, and the model has {len(blocks)}; give a larger number")
    try:
        zeros = {name: role.zero for name, role in find_roles(probe.model, CPU).items() if role.ends_branch}
    except UserError as error:
        raise CannotGrow(str(error).partition(", since ")[2] or str(error)) from None
    weights = cheap_weights(probe.model, CPU)
    expected = logits_of(probe.model, weights)
    for layers in _arrangements(probe, count):
        try:
            model = probe.with_settings(_settings_for(probe, layers)).model
            if are_same(logits_of(model, _weights_for(model, layers, weights, zeros)), expected):
                grown = stored.with_settings(_settings_for(stored, layers))
                return grown.with_tensors(_tensors_for(grown.model, layers, stored, zeros))
            refusal = CannotGrow("what its layers compute depends on their number")
        except CannotGrow as error:
            refusal = error
    raise refusal


def _block_names(model: Any) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in find_blocks(text_backbone(model))]


def _arrangements(stored: Stored, count: int) -> Iterator[list[Layer]]:
    """Where new layers may go, the best first. The pattern of the layers' kinds goes on as it was.

    Spread out, they change the others' indices, on which some families' settings depend.
    """
    blocks = find_blocks(text_backbone(stored.model))
    depth, lists = len(blocks), _lists_by_layer(stored.settings, len(blocks)).values()
    kinds = [
        ([(name, each.shape) for name, each in block.named_parameters()], [each[index] for each in lists])
        for index, block in enumerate(blocks)
    ]
    lead, period = next(
        (lead, end - lead)
        for end in range(1, depth + 1)
        for lead in range(end)
        if kinds[end:] == kinds[lead : depth - end + lead]
    )
    rounds, added = (depth - lead) // period, (count - depth) // period
    spread = [Layer(index) for index in range(lead)]
    for done in range(rounds):
        own = range(lead + done * period, lead + (done + 1) * period)
        copies = (done + 1) * added // rounds - done * added // rounds
        spread += [*map(Layer, own), *[Layer(index, is_new=True) for index in own] * copies]
    spread += map(Layer, range(lead + rounds * period, depth))
    for start, step in (spread, period), *(([*map(Layer, range(depth))], each) for each in (period, 1)):
        layers = list(start)
        while len(layers) < count:
            layers.append(Layer(layers[-step].origin, is_new=True))
        yield layers


def _lists_of_indices(settings: dict[str, Any], depth: int) -> dict[str, list[int]]:
    """The settings that name some layers, as `mlp_only_layers` does."""
    return {
        key: value
        for key, value in settings.items()
        if _ABOUT_LAYERS.search(key) and not _NOT_ABOUT_LAYERS.search(key) and key != "no_rope_layers"
        if isinstance(value, list) and value == [index for index in range(depth) if index in value]
    }


def _lists_by_layer(settings: dict[str, Any], depth: int) -> dict[str, list[Any]]:
    """The settings that have a value for each layer, as `layer_types` does."""
    others = _lists_of_indices(settings, depth)
    return {
        key: value
        for key, value in settings.items()
        if isinstance(value, list) and len(value) == depth and key not in others
        if (_ABOUT_LAYERS.search(key) or depth > _LONGEST_OTHER_LIST) and not _NOT_ABOUT_LAYERS.search(key)
    }


def _settings_for(stored: Stored, layers: list[Layer]) -> dict[str, Any]:
    settings, origins = stored.settings, [layer.origin for layer in layers]
    depth = max(origins) + 1
    changes: dict[str, Any] = {"num_hidden_layers": len(layers)}
    for key, values in _lists_by_layer(settings, depth).items():
        changes[key] = [values[origin] for origin in origins]
    for key, named in _lists_of_indices(settings, depth).items():
        changes[key] = [index for index, origin in enumerate(origins) if origin in named]
    changes |= {key: len(layers) - 1 for key in _LAST_LAYER_KEYS if settings.get(key) == depth - 1}
    if own := {int(index): each for index, each in (settings.get("per_layer_config") or {}).items()}:
        changes["per_layer_config"] = {at: own[origin] for at, origin in enumerate(origins) if origin in own}
    return changes


def _weights_for(
    model: Any, layers: list[Layer], weights: dict[str, Tensor], zeros: dict[str, float]
) -> dict[str, Tensor]:
    """The grown model's parameters, which share the memory of the source's."""
    blocks, grown = _block_names(model), {}
    by_block = dict(zip(blocks, layers, strict=False))
    for name, parameter in model.named_parameters():
        found = NUMBERED.fullmatch(name)
        layer = by_block.get(found[1] + found[2]) if found else None
        origin = f"{found[1]}{layer.origin}{found[3]}" if found and layer else name
        if origin not in weights or weights[origin].shape != parameter.shape or len(blocks) != len(layers):
            raise CannotGrow(f"the shape of {name} depends on the layers' number or order")
        is_silent = layer and layer.is_new and origin in zeros
        grown[name] = _constant(weights[origin], zeros[origin]) if is_silent else weights[origin]
    return grown


def _constant(like: Tensor, value: float) -> Tensor:
    """Zeros that are never written take no memory."""
    length = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    values = torch.full([length], value) if value else torch.from_numpy(np.zeros(length, np.float32))
    return values.as_strided(like.shape, like.stride())


def _tensors_for(model: Any, layers: list[Layer], source: Stored, zeros: dict[str, float]) -> Reads:
    blocks, buffers = _block_names(source.model), dict(model.named_buffers())
    inside = tuple(f"{block}." for block in blocks)
    keys = [route.keys[0] for route in source.routes if route.names and route.names[0].startswith(inside)]
    stems = {found[1] for found in map(NUMBERED.fullmatch, keys) if found}
    tensors: Reads = {}
    for route in source.routes:
        found = NUMBERED.fullmatch(route.keys[0])
        if not (found and found[1] in stems):
            tensors |= {key: source.tensors[key] for key in route.keys}
            continue
        origin, name = int(found[2]), next(iter(route.names), "")
        silent = {zeros.get(each) for each in route.names}
        if len(silent) > 1 or (name and not name.startswith(inside[origin : origin + 1])):
            raise CannotGrow(f"its files don't hold {name} by itself under its layer's number")
        places = {index: layer.is_new for index, layer in enumerate(layers) if layer.origin == origin}
        # Multi-token prediction layers are numbered on from the last block.
        for index, is_new in (places or {origin + len(layers) - len(blocks): False}).items():
            buffer = buffers.get(_renumbered(name, index))
            for key in route.keys:
                read = source.tensors[key]
                if is_new and name in zeros:
                    read = partial(_filled, read, torch.tensor(zeros[name]))
                elif is_new and buffer is not None and buffer.is_floating_point():
                    read = partial(_filled, read, buffer)  # Gemma 4 scales a block's whole output by one.
                tensors[_renumbered(key, index)] = read
    return tensors


def _renumbered(key: str, index: int) -> str:
    return NUMBERED.sub(rf"\g<1>{index}\g<3>", key)


def _filled(read: Callable[[], Tensor], values: Tensor) -> Tensor:
    return torch.empty_like(read()).copy_(values)
