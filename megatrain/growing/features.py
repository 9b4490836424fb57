"""Wider feed-forward layers. A new feature reads through random weights, and writes through zeros.

Copies of the old features would need their outgoing weights divided, which 16 bits can't hold exactly.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megatrain.errors import UserError
from megatrain.growing.proof import CPU, are_same, logits_of
from megatrain.growing.stored import NUMBERED, CannotGrow, Reads, Stored, drawn
from megatrain.models.hf.architecture import text_backbone
from megatrain.models.hf.cheap_weights import cheap_weights
from megatrain.models.hf.internals import LazyTensors, Route, find_routes

_SIZE_KEYS = (
    *("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    *("ffn_dim", "ffn_hidden_size", "n_inner"),
)
"""In a mixture, the experts' own size comes first."""
_PROBED_SIZES = (32, 48)
_SAMPLES = 1 << 16


class Widening(NamedTuple):
    """How one tensor grows."""

    shape: torch.Size
    features: int
    """Their number in the source's layer. A fused tensor has each of them several times."""
    writes: bool
    is_interleaved: bool
    """A fused tensor has each feature's rows together, as in GPT-OSS, and not each projection's."""

    def apply(self, tensor: Tensor, key: str) -> Tensor:
        axis = _grown_axis(key, tensor.shape, self.shape)
        parts = 1 if self.is_interleaved else tensor.shape[axis] // self.features
        old = tensor.unflatten(axis, (parts, -1))
        shape = list(old.shape)
        shape[axis + 1] = self.shape[axis] // parts - shape[axis + 1]
        if self.writes:
            new = tensor.new_zeros(shape)
        else:  # They are as large as the trained ones, whatever the initializer or µP made of those.
            sample = tensor.flatten()[:: tensor.numel() // _SAMPLES | 1].float()
            new = drawn(shape, float(sample.square().mean().sqrt()), tensor.dtype, f"{key} {self.shape}")
        return torch.cat([old, new], axis + 1).flatten(axis, axis + 1)


def widened(stored: Stored, size: int) -> Stored:
    key, narrow, wide = _size_key(stored)
    name = next(iter(_widenings(narrow.model, wide.model, False)))
    shapes = [each.model.get_parameter(name).shape for each in (narrow, wide, stored)]
    axis = _grown_axis(name, *shapes[:2])
    if size <= (old := _PROBED_SIZES[0] * shapes[2][axis] // shapes[0][axis]):
        raise UserError(f"--intermediate_size is the new {key}, and the model has {old}; give a larger one")
    is_interleaved = _proven_layout(narrow.model, wide.model)
    grown = stored.with_settings({key: size})
    widenings = _widenings(stored.model, grown.model, is_interleaved)
    tensors = {key: stored.tensors[key] for route in stored.routes for key in route.keys}
    for route, keys in _routes_with_prediction_layers(stored):
        if not widenings.keys().isdisjoint(route.names):
            reads = {key: stored.tensors[keys[key]] for key in route.keys}
            wider = _along(route, reads, stored.model, grown.model, widenings)
            tensors |= {keys[key]: wider[key] for key in route.keys}
    return grown.with_tensors(tensors)


def _size_key(stored: Stored) -> tuple[str, Stored, Stored]:
    """The setting for the size, and the model at two small values of it."""
    settings = stored.settings
    for key in (key for key in _SIZE_KEYS if isinstance(settings.get(key, ""), int | None)):
        with suppress(CannotGrow):
            narrow, wide = (stored.with_settings({key: size}) for size in _PROBED_SIZES)
            if _widenings(narrow.model, wide.model, False):
                return key, narrow, wide
    raise CannotGrow("no single setting gives the size of its feed-forward layers")


def _proven_layout(narrow: Any, wide: Any) -> bool:
    """Whether fused tensors are interleaved. Layers share their stand-in weights, to take one's memory."""
    cheap, firsts = cheap_weights(narrow, CPU), dict[Any, str]()
    alike = {
        name: firsts.setdefault((NUMBERED.sub(r"\1\3", name), each.shape), name)
        for name, each in cheap.items()
    }
    expected = logits_of(narrow, {name: cheap[first] for name, first in alike.items()})
    for is_interleaved in (False, True):
        widenings = _widenings(narrow, wide, is_interleaved)
        wider = cheap | {n: widenings[n].apply(cheap[n], n) for n in firsts.values() if n in widenings}
        if are_same(logits_of(wide, {name: wider[first] for name, first in alike.items()}), expected):
            return is_interleaved
    raise CannotGrow("its feed-forward features act on each other, as they do through a norm")


def _widenings(model: Any, grown: Any, is_interleaved: bool) -> dict[str, Widening]:
    before, after = ({name: p.shape for name, p in each.named_parameters()} for each in (model, grown))
    if before.keys() != after.keys():
        raise CannotGrow("it has other parameters at that size")
    axes = {
        name: _grown_axis(name, before[name], after[name]) for name in before if before[name] != after[name]
    }
    writers = []
    for name, axis in axes.items():
        owner = model.get_submodule(path := name.rpartition(".")[0])
        if isinstance(owner, nn.Linear | Conv1D):
            writes = len(before[name]) == 2 and axis == isinstance(owner, nn.Linear)
        else:  # Stacked experts define their projections in the order of their use.
            own = [f"{path}.{each}" for each, _ in owner.named_parameters(recurse=False)]
            writes = len(before[name]) > 1 and name == [each for each in own if each in axes][-1]
        writers += [name] * writes
    if axes and not writers:
        raise CannotGrow("no matrix takes its feed-forward features back to the residual stream")

    def features(name: str) -> int:
        nearest = max(
            writers,
            key=lambda writer: len(posixpath.commonpath([each.replace(".", "/") for each in (name, writer)])),
        )
        return before[nearest][axes[nearest]]

    return {name: Widening(after[name], features(name), name in writers, is_interleaved) for name in axes}


def _grown_axis(name: str, before: torch.Size, after: torch.Size) -> int:
    axes = [axis for axis, size in enumerate(before) if size != after[axis]]
    if len(axes) != 1 or after[axes[0]] < before[axes[0]]:
        raise CannotGrow(f"{name} would go from {list(before)} to {list(after)}")
    return axes[0]


def _routes_with_prediction_layers(stored: Stored) -> Iterator[tuple[Route, dict[str, str]]]:
    """Each route, and its keys in the files. A multi-token prediction layer goes as a block like it does."""
    blocks: dict[str, None] = {}
    ignored: dict[str, dict[str, str]] = defaultdict(dict)
    for route in stored.routes:
        yield route, {key: key for key in route.keys}
        if found := NUMBERED.fullmatch(route.keys[0]):
            if route.names:
                blocks[found[1] + found[2]] = None
            else:
                ignored[found[1] + found[2]][found[3].removeprefix(".mtp_block")] = route.keys[0]
    stems = {block.rstrip("0123456789") for block in blocks}
    for layer, by_ending in ignored.items():
        if layer in blocks or not ("mtp" in layer or layer.rstrip("0123456789") in stems):
            continue
        left = dict(by_ending)
        for block in reversed(blocks):
            keys = {block + ending: key for ending, key in left.items()}
            for route in find_routes(stored.model, keys):
                if route.names and route.names[0].startswith(_decoder_name(stored.model)):
                    left = {ending: key for ending, key in left.items() if block + ending not in route.keys}
                    yield route, keys


def _decoder_name(model: Any) -> str:
    return next(name for name, module in model.named_modules() if module is text_backbone(model))


def _along(route: Route, reads: LazyTensors, model: Any, grown: Any, widenings: dict[str, Widening]) -> Reads:
    """The route's tensors in the grown model."""
    if len(route.names) == 1 < len(route.keys):  # Each expert has keys of its own, and is read by itself.
        widening = widenings[route.names[0]]
        blank = route.to_file(grown, {route.names[0]: torch.empty(widening.shape, device="meta")})
        return {
            key: partial(_read_wider, widening._replace(shape=blank[key].shape), reads[key], key)
            for key in route.keys
        }

    def read(key: str) -> Tensor:
        tensors = route.to_module(model, reads)
        tensors |= {name: widenings[name].apply(tensors[name], name) for name in tensors if name in widenings}
        return route.to_file(grown, tensors)[key]

    return {key: partial(read, key) for key in route.keys}


def _read_wider(widening: Widening, read: Callable[[], Tensor], key: str) -> Tensor:
    return widening.apply(read(), key)
