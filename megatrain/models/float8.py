"""float8 matrix products in the blocks' linear layers and experts, through `torchao`.

Shapes: T tokens, K choices of each, S = T·K, R rows once groups are padded, X experts, E features.
"""

import copy
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface

from megatrain.errors import UserError
from megatrain.kernels.choice import Findings, Kernels
from megatrain.kernels.torchao_internals import (
    MX_TOKENS,
    Product,
    group_by_group,
    grouped_product,
    linear_product,
)
from megatrain.kernels.trials import Operation, Unavailable
from megatrain.models.hf.experts import find_mixtures

logger = logging.getLogger(__name__)

# What a layer's sizes must divide by. The finest scales come first, and so win a near tie.
_ALIGNMENTS = {"mxfp8": 32, "rowwise": 16, "tensorwise": 16}
_SPACING = torch.finfo(torch.float8_e4m3fn).eps
_TOKENS = {"cpu": 32, "cuda": 8192}
_EXPERTS = "megatrain_float8"


class Float8Linear(nn.Linear):
    recipe: str
    product: Product

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.product(inputs, self.weight)
        return outputs if self.bias is None else outputs + self.bias


def choose_float8(
    blocks: list[nn.Module], setting: bool | str, kernels: Kernels, dtype: torch.dtype, compiled: bool
) -> tuple[str, bool]:
    """Collective. The recipe, checked on this device, and whether the experts take it too."""
    device = kernels.device
    if find_spec("torchao") is None:
        raise UserError("model.float8 needs torchao; install megatrain's float8 extra")
    if dtype != torch.bfloat16:
        raise UserError("model.float8 works on bf16 weights; set precision: amp_bf16")
    if device.type == "cpu":
        logger.warning("model.float8 is emulated on a CPU: it rounds as on a GPU, and is slower than bf16.")
    # Ranks hold other layers under a pipeline, and must still try the same things.
    alignment = _ALIGNMENTS.get(str(setting), 16)
    sizes = kernels.ranks.gather([tuple(layer.weight.shape) for layer in _linears(blocks, alignment)])
    if not (largest := max((size for own in sizes for size in own), default=None)):
        raise UserError(f"model.float8: no linear layer in the blocks has sizes that divide by {alignment}")
    operation = linear_operation(device, dtype, largest, compiled)
    recipe = _choose(kernels, operation, "" if setting is True else str(setting), "linear layers")
    stacks = kernels.ranks.gather([tuple(each.down_proj.shape) for each in _experts(blocks, recipe)])
    if not (largest := max((size for own in stacks for size in own), default=None)):
        return recipe, False
    operation = experts_operation(device, dtype, recipe, largest, compiled)
    return recipe, _choose(kernels, operation, "" if setting is True else "float8", "experts") == "float8"


def use_float8(blocks: list[nn.Module], recipe: str, with_experts: bool, emulated: bool) -> None:
    """Parameters keep their names and precision, and layers their hooks."""
    product, layers = linear_product(recipe, emulated), _linears(blocks, _ALIGNMENTS[recipe])
    for layer in layers:
        layer.__class__ = Float8Linear
        vars(layer).update(recipe=recipe, product=product)
    grouped, stacks = grouped_product(recipe, emulated), _experts(blocks, recipe) if with_experts else []
    for experts in stacks:
        # Its own copy, since the model's also serves the copies that sample.
        vars(experts).update(config=copy.copy(experts.config), product=grouped, tile=_expert_tile(recipe))
        experts.config._experts_implementation = _EXPERTS
    logger.info(
        "In float8 (%s): %d linear layers and %d layers of experts.", recipe, len(layers), len(stacks)
    )


def _choose(kernels: Kernels, operation: Operation, named: str, part: str) -> str:
    """A recipe decides the rounding, so a run keeps its first wherever the device can run it."""
    findings = Findings(operation, kernels.device, kernels.ranks)
    name = named or {**kernels.earlier, **kernels.chosen}.get(operation.name)
    if not name or (not named and findings.verdict(name).problem):
        name = kernels.choose(operation)
    if problem := findings.verdict(name).problem:
        advice = "give true, which takes what this device can run" if named else "turn it off"
        raise UserError(f"model.float8: for {part}, {name} {problem}; {advice}")
    kernels.chosen[operation.name] = name
    return name


def linear_operation(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...] = (8192, 2048), compiled: bool = True
) -> Operation:
    outputs, inputs = (size + -size % 32 for size in shape)
    is_emulated = device.type == "cpu"
    # An emulation's time says nothing, so a CPU takes the recipe that most GPUs can run.
    recipes = ["rowwise", "tensorwise", "mxfp8"] if is_emulated else list(_ALIGNMENTS)
    return Operation(
        "float8",
        {each: _missing(each, device) or linear_product(each, is_emulated) for each in recipes},
        F.linear,
        lambda: [_random(device, dtype, rows, inputs) for rows in (_TOKENS[device.type] - 3, outputs)],
        f"{inputs} to {outputs} features",
        dtype,
        is_small=is_emulated,
        compiled=compiled and not is_emulated,
        tolerance=_SPACING,
        plain="rowwise",
        libraries=["torchao"],
    )


def experts_operation(
    device: torch.device, dtype: torch.dtype, recipe: str, shape: tuple[int, ...], compiled: bool
) -> Operation:
    is_emulated, count = device.type == "cpu", min(shape[0], 2 if device.type == "cpu" else 32)
    each = MX_TOKENS * (1 if is_emulated else 4)

    def example() -> list[Tensor]:
        ends_X = torch.arange(1, count + 1, device=device, dtype=torch.int32) * each
        return [
            _random(device, dtype, count * each, shape[2]),
            _random(device, dtype, count, *shape[1:]),
            ends_X,
        ]

    def in_bf16(inputs: Tensor, weight: Tensor, ends_X: Tensor) -> Tensor:
        return F.grouped_mm(inputs, weight.mT, offs=ends_X)

    return Operation(
        "float8 experts",
        {"bf16": in_bf16, "float8": grouped_product(recipe, is_emulated)},
        lambda *arguments: group_by_group(F.linear, *arguments),
        example,
        f"{recipe}, {count} of {shape[1]} by {shape[2]}",
        dtype,
        is_small=is_emulated,
        compiled=compiled and not is_emulated,
        tolerance=_SPACING,
        plain="bf16",
        libraries=["torchao"],
    )


def _missing(recipe: str, device: torch.device) -> Unavailable | None:
    least, gpus = ((10, 0), "Blackwell") if recipe == "mxfp8" else ((8, 9), "Ada, Hopper")
    if find_spec("torchao") is None:
        return Unavailable("needs torchao", "pip install torchao")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < least:
        return Unavailable(f"needs a later GPU ({gpus} or newer)")
    return None


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def _linears(blocks: list[nn.Module], alignment: int) -> list[nn.Linear]:
    """Adapters are too small to gain, and a router's choice of experts is too sensitive."""
    return [
        layer
        for block in blocks
        for name, layer in block.named_modules()
        if type(layer) is nn.Linear and "lora_" not in name and not name.endswith(("gate", "router"))
        if layer.in_features % alignment == layer.out_features % alignment == 0
    ]


def _expert_tile(recipe: str) -> int:
    """What an expert's sizes, and its number of tokens, must divide by."""
    return MX_TOKENS if recipe == "mxfp8" else 16


def _experts(blocks: list[nn.Module], recipe: str) -> list[Any]:
    """Those that take their forward pass from the registry of `transformers`."""
    stacks = [mixture.experts for block in blocks for mixture in find_mixtures(block)]
    return [
        each
        for each in stacks
        if hasattr(each, "is_concatenated")
        and not any(n % _expert_tile(recipe) for n in each.down_proj.shape[1:])
    ]


def _run_experts(experts: Any, hidden_TE: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
    """Each expert's tokens are padded to whole tiles, in a buffer of a size that no routing changes."""
    chosen_S, tile, count = chosen_TK.flatten(), experts.tile, experts.num_experts
    counts_X = chosen_S.new_zeros(count).index_add(0, chosen_S, torch.ones_like(chosen_S))
    padding_X, rows = tile - counts_X % tile, (len(chosen_S) // tile + count) * tile
    places_S = chosen_S.argsort(stable=True).argsort() + (padding_X.cumsum(0) - padding_X)[chosen_S]
    # The last expert takes the spare rows, so that no row of a result is left unwritten.
    ends_X = F.pad((counts_X + padding_X).cumsum(0)[:-1], (0, 1), value=rows).int()
    owners_R = chosen_S.new_zeros(rows).index_copy(0, places_S, chosen_S)

    def project(inputs: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        outputs = experts.product(inputs.contiguous(), weight.mT if experts.is_transposed else weight, ends_X)
        if not experts.has_bias:
            return outputs
        # Through fp32, in which the bias's gradient is then summed.
        return outputs + getattr(experts, f"{name}_bias").float()[owners_R].to(outputs.dtype)

    inputs_SE = hidden_TE.repeat_interleave(chosen_TK.shape[1], 0)
    inputs_RE = inputs_SE.new_zeros(rows, inputs_SE.shape[1]).index_copy(0, places_S, inputs_SE)
    activate: Callable[[Tensor], Tensor] = experts._apply_gate if experts.has_gate else experts.act_fn
    inner = activate(project(inputs_RE, "gate_up_proj" if experts.has_gate else "up_proj"))
    outputs_SE = project(inner, "down_proj").index_select(0, places_S)
    if experts.has_post_expert_norm:
        outputs_SE = experts._apply_post_expert_norm(outputs_SE, chosen_S)
    return (outputs_SE.unflatten(0, chosen_TK.shape) * weights_TK[..., None]).sum(1).to(hidden_TE.dtype)


ExpertsInterface.register(_EXPERTS, _run_experts)
