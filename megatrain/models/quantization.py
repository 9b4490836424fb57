"""`model.quantize`: a meta model's frozen matrices, replaced by packed ones that engines can shard."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from megatrain.distributed.seeds import seeded
from megatrain.distributed.shards import Placement
from megatrain.errors import UserError
from megatrain.kernels import nf4
from megatrain.models.extending import extend, lending
from megatrain.models.hf.architecture import find_blocks, text_backbone
from megatrain.models.lora import is_adapter
from megatrain.models.spec import ModelSpec

_PACKED = "_nf4"
# Relative errors of rounding. An ordinary matrix has 0.09.
_EXACT, _NEAR = 1e-5, 0.075
_SAMPLED_ROWS = 64


def quantizable(model: PreTrainedModel) -> dict[str, bool]:
    """The blocks' linear layers and experts, each weight with whether its rows are whole NF4 blocks.

    Routers are left out: they are small, and their choices are sensitive.
    """
    in_blocks = {inner for block in find_blocks(text_backbone(model)) for inner in block.modules()}
    found = {}
    for path, owner in model.named_modules():
        is_router = not {"gate", "router"}.isdisjoint(path.split("."))
        if owner not in in_blocks or is_adapter(path) or is_router:
            continue
        axes = 2 if isinstance(owner, nn.Linear | Conv1D) else 3 if hasattr(owner, "has_gate") else None
        for name, weight in owner.named_parameters(recurse=False):
            if weight.ndim == axes:
                found[f"{path}.{name}"] = _by_rows(owner, weight).shape[-1] % nf4.BLOCK == 0
    return found


def as_quantized(model: nn.Module, name: str, weight: Tensor) -> Tensor:
    """The fp32 values that the model's weight of that name has once it is quantized."""
    owner = _owner(model, name)
    values = nf4.dequantize(nf4.quantize(_by_rows(owner, weight)), weight.new_empty(0, dtype=torch.float32))
    return _by_rows(owner, values).contiguous()


def quantized_spec(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> ModelSpec:
    """The model is already split. Its weights are quantized whole, one at a time, as they are read."""
    owners = {name: _owner(spec.module, name) for name in spec.quantized}
    placements = dict(
        (name + _PACKED, _packed_placement(name, owners[name], at)) if name in owners else (name, at)
        for name, at in spec.placements.items()
    )
    pack_weights(spec.module, spec.quantized, dtype)

    def weights(names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in spec.weights(dict.fromkeys(name.removesuffix(_PACKED) for name in names).keys()):
            if name in owners:
                yield name + _PACKED, nf4.quantize(_by_rows(owners[name], weight.to(device)))
            else:
                yield name, weight

    return replace(spec, weights=weights, placements=placements)


def has_merged_adapters(model: Any, stored: Collection[str], read: Callable[[str], Tensor]) -> bool:
    """Whether the stored model is the result of a 4-bit run. Of the experts, only the last are read."""
    names = [name for name, fits in quantizable(model).items() if fits and name in stored]
    stacks = [name for name in names if model.get_parameter(name).ndim == 3]
    sampled = [name for name in names if name not in stacks[:-2]]
    return any(_rounds_back(_by_rows(_owner(model, name), read(name))) for name in sampled)


def keeping_small_changes(model: Any, read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """A reader that rounds a 4-bit run's merged weights stochastically, which keeps them on average.

    Rounded to the nearest level, they would fall back to the values that the adapters were trained on.
    """
    fits = quantizable(model)

    def rounded(name: str) -> Tensor:
        weight = read(name)
        if not (fits.get(name) and _rounds_back(by_rows := _by_rows(owner := _owner(model, name), weight))):
            return weight
        with seeded(weight.device, "nf4", name):
            return _by_rows(owner, nf4.round_stochastically(by_rows)).contiguous()

    return rounded


def _rounds_back(by_rows: Tensor) -> bool:
    """Whether it lies beside NF4's levels, and not on them or anywhere between."""
    sample = by_rows[..., :_SAMPLED_ROWS, :].float()
    error = (nf4.dequantize(nf4.quantize(sample), sample) - sample).norm() / sample.norm()
    return bool(max(_EXACT, torch.finfo(by_rows.dtype).eps / 3) < error < _NEAR)


def pack_weights(model: nn.Module, names: Collection[str], dtype: torch.dtype) -> None:
    """Give a meta model's weights their packed shapes. Its code goes on reading them, in `dtype`."""
    experts: dict[str, list[str]] = {}
    for name in names:
        owner, (path, _, attribute) = _owner(model, name), name.rpartition(".")
        if attribute not in owner._parameters:  # Another pipeline stage's.
            continue
        *rows, columns = _by_rows(owner, owner._parameters[attribute]).shape
        packed = torch.empty(*rows, _bytes(columns), dtype=torch.uint8, device="meta")
        # In the weight's own place, since a split model's parameters are joined in their order.
        owner._parameters = dict(
            (key + _PACKED, nn.Parameter(packed, False)) if key == attribute else (key, each)
            for key, each in owner._parameters.items()
        )
        if isinstance(owner, nn.Linear | Conv1D):
            is_plain = type(owner).forward in (nn.Linear.forward, Conv1D.forward)
            extend(owner, _PackedLinear if is_plain else _PackedWeight, _weight_dtype=dtype)
        else:
            experts.setdefault(path, []).append(attribute)
    for path, attributes in experts.items():
        # peft's wrappers read the weights too, so they run inside.
        extend(model.get_submodule(path.partition(".base_layer")[0]), _PackedExperts, _packed=attributes)


class _PackedWeight:
    @property
    def weight(self: Any) -> Tensor:
        like = self.weight_nf4.new_empty(0, dtype=self._weight_dtype)
        return _by_rows(self, nf4.dequantize(self.weight_nf4, like))


class _PackedLinear(_PackedWeight):
    def forward(self: Any, inputs: Tensor) -> Tensor:
        return nf4.linear(inputs, self.weight_nf4, self.bias)


class _PackedExperts:
    @torch.compiler.disable
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Backward runs the experts again, or each layer's whole weights would be kept for it."""
        run = super().forward  # type: ignore[misc]
        experts = self.get_base_layer() if hasattr(self, "base_layer") else self

        def on_whole_weights(hidden: Tensor, *rest: Any, **named: Any) -> Any:
            like = hidden.new_empty(0)
            whole = {name: nf4.dequantize(getattr(experts, name + _PACKED), like) for name in self._packed}
            with lending(experts._buffers, whole):
                return run(hidden, *rest, **named)

        if not torch.is_grad_enabled():
            return on_whole_weights(*args, **kwargs)
        return checkpoint(on_whole_weights, *args, use_reentrant=False, **kwargs)


def _packed_placement(name: str, owner: nn.Module, at: Placement) -> Placement:
    order = -1 if isinstance(owner, Conv1D) else 1
    (*rows, columns), (*own_rows, own) = at.shape[::order], at.region[::order]
    if own.start % nf4.BLOCK or own.stop % nf4.BLOCK:
        raise UserError(
            f"model.quantize: parallel.tensor cuts the {columns} columns of {name} inside a block of "
            f"{nf4.BLOCK} values; pick a degree that divides {columns // nf4.BLOCK}, or another split"
        )
    region = (*own_rows, range(_bytes(own.start), _bytes(own.stop)))
    return replace(at, shape=(*rows, _bytes(columns)), region=region, is_trained=False, dtype=torch.uint8)


def _bytes(columns: int) -> int:
    return columns // nf4.BLOCK * nf4.BLOCK_BYTES


def _owner(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _by_rows(owner: nn.Module, weight: Any) -> Tensor:
    """GPT-2 stores its matrices transposed."""
    return weight.T if isinstance(owner, Conv1D) else weight
