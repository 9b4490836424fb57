"""Muon: momentum, orthogonalized matrix by matrix."""

import math
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config.optimizers import OPTIONS
from megatrain.config.schema import OptimConfig
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import LocalShard
from megatrain.engines.precision import has_bf16
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec
from megatrain.optim.fused_projections import Parts, fused_parts
from megatrain.optim.parameter_groups import is_decayed, matches
from megatrain.optim.whole_matrices import WholeMatrices


class Matrix(NamedTuple):
    """The matrix that a parameter is, or each in its stack of matrices."""

    rows: int
    columns: int
    parts: Parts | None = None
    """The projections that are fused in it, each of which is orthogonalized by itself."""

    @property
    def longest_side(self) -> int:
        if self.parts is None:
            return max(self.rows, self.columns)
        return max(self.rows if self.parts.axis else self.columns, *self.parts.sizes)


Sides = dict[str, Matrix]

# The quintic of torch.optim.Muon, which takes singular values to about 1 in five steps.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
# The root mean square of a typical AdamW update. With the same one, Muon can share its rate and decay.
_UPDATE_RMS = 0.2
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iteration, in the matrix's own type."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=_LEAST_NORM)
    # A CPU without bf16 is many times faster if it multiplies in fp32 and rounds each result.
    operands = torch.float32 if matrix.is_cpu and not has_bf16(matrix.device) else matrix.dtype

    def rounded(values: Tensor) -> Tensor:
        return values.to(matrix.dtype).to(operands)

    wide = rounded(wide)
    for _ in range(steps):
        gram = rounded(wide @ wide.T)
        polynomial = rounded(torch.addmm(gram, gram, gram, beta=_B, alpha=_C))
        wide = rounded(torch.addmm(wide, polynomial, wide, beta=_A))
    return (wide.T if is_tall else wide).to(matrix.dtype)


def muon_matrices(config: OptimConfig, spec: ModelSpec, in_parts: bool = True) -> Sides:
    """The parameters that Muon updates. Call it before an engine shards them."""
    if config.name != "muon":
        return {}
    patterns: Any = config.options.get("parameters")
    in_blocks = {inner for block in spec.blocks for inner in block.modules()}
    sides: Sides = {}
    for name, parameter in spec.module.named_parameters():
        owner, shape = spec.module.get_submodule(name.rpartition(".")[0]), tuple(parameter.shape)
        if not parameter.requires_grad or len(shape) < 2:
            continue
        is_kernel = isinstance(owner, _CONVOLUTIONS)
        rows, columns = (shape[0], math.prod(shape[1:])) if is_kernel else shape[-2:]
        is_hidden = owner in in_blocks and _is_linear_map(name, shape, owner)
        if min(rows, columns) > 1 and (any(matches(name, p) for p in patterns) if patterns else is_hidden):
            parts = fused_parts(spec.module, name) if in_parts and not is_kernel else None
            sides[name] = Matrix(rows, columns, parts)
    if not sides and not patterns:
        raise UserError(
            "optim.name: muon updates the trained matrices in a model's blocks, and this model has none; "
            'name the hidden matrices in optim.options.parameters, as in ["encoder.*"], or use adamw'
        )
    return sides


def _is_linear_map(name: str, shape: tuple[int, ...], owner: nn.Module) -> bool:
    """Whether it is a linear map, and not a table, a depthwise filter or a grid of gains."""
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or getattr(owner, "groups", 1) != 1:
        return False
    return is_decayed(name, shape) and (name.endswith(("weight", "proj")) or "expert" in name)


class MuonRule:
    def __init__(self, config: OptimConfig, sides: Sides) -> None:
        options: dict[str, Any] = OPTIONS["muon"] | config.options
        self._momentum, self._nesterov = options["momentum"], options["nesterov"]
        self._steps, self._sides = options["ns_steps"], sides
        self._plans: dict[tuple[int, ...], tuple[dict[str, LocalShard], WholeMatrices]] = {}

    def attach(self, shards: Mapping[str, LocalShard], mesh: Mesh) -> None:
        self._shards, self._mesh = shards, mesh

    def blank_state(self, holder: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(holder)}

    def update(self, group: dict[str, Any], state: MutableMapping[Tensor, Any]) -> None:
        """Collective: an engine steps the same parameters together on every rank."""
        for holder in group["params"]:
            state[holder] = state[holder] or self.blank_state(holder)
        shards, matrices = self._plan(group["params"])
        directions = {name: self._direction(shard, state[shard.holder]) for name, shard in shards.items()}
        matrices.transform(
            self._orthogonalize, {name: shards[name].boxed(directions[name]) for name in shards}
        )
        for name, shard in shards.items():
            scale = _UPDATE_RMS * math.sqrt(self._sides[name].longest_side)
            weights = shard.within(shard.holder).mul_(1 - group["lr"] * group["weight_decay"])
            weights.add_(directions[name], alpha=-group["lr"] * scale)

    def _orthogonalize(self, name: str, whole: Tensor) -> Tensor:
        matrix = self._sides[name]

        def of_part(part: Tensor) -> Tensor:
            # `update` scales all parts as the largest needs it.
            return orthogonalize(part, self._steps) * math.sqrt(max(part.shape) / matrix.longest_side)

        return matrix.parts.map(of_part, whole) if matrix.parts else orthogonalize(whole, self._steps)

    def _direction(self, shard: LocalShard, state: dict[str, Tensor]) -> Tensor:
        assert shard.holder.grad is not None
        gradient = shard.within(shard.holder.grad.contiguous())
        momentum = shard.within(state["momentum_buffer"]).lerp_(gradient, 1 - self._momentum)
        direction = gradient.lerp(momentum, self._momentum) if self._nesterov else momentum
        return direction.to(torch.bfloat16, copy=True)

    def _plan(self, holders: list[Tensor]) -> tuple[dict[str, LocalShard], WholeMatrices]:
        key = tuple(map(id, holders))
        if key not in self._plans:
            wanted = set(key)
            shards = {name: shard for name, shard in self._shards.items() if id(shard.holder) in wanted}
            sides = {name: self._sides[name][:2] for name in shards}
            layouts = {name: shard.layout for name, shard in shards.items()}
            self._plans[key] = shards, WholeMatrices(layouts, sides, self._mesh.world, self._mesh.device)
        return self._plans[key]
