"""Splitting a meta model as the mesh says, and the start-up check that its output stays the same."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks, describe
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import Placement
from megatrain.errors import UserError
from megatrain.models.hf.cheap_weights import cheap_weights, running_on
from megatrain.models.hf.flops import attention_shapes, costs_by_block
from megatrain.models.hf.mtp import prediction_layers
from megatrain.models.hf.path_check import TOLERANCE, probe_output
from megatrain.models.hf.recurrent_heads import head_counts
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import ModelSpec, set_storage
from megatrain.parallel.collectives import Peers
from megatrain.parallel.experts import split_experts
from megatrain.parallel.heads import most_context_ranks
from megatrain.parallel.recurrent import recurrent_layers_of, split_recurrent_layers
from megatrain.parallel.schedule import share_blocks
from megatrain.parallel.split_model import SplitLanguageModel
from megatrain.parallel.stages import BlockOutput, Stages
from megatrain.parallel.tensor import Cuts, split_layers

logger = logging.getLogger(__name__)

Parts = tuple[tuple[int, ...], ...]


def split_model(
    spec: ModelSpec, mesh: Mesh, config: Config, dtype: torch.dtype, check: bool = True
) -> ModelSpec:
    """Collective. The spec of this rank's slices; its weights still come whole, under their own names."""
    if not mesh.splits_model:
        return spec
    whole: LanguageModel = spec.forward
    model, device = whole.model, mesh.device
    with _refusing(model, mesh):
        require_splittable(whole, mesh)
        output = BlockOutput(model.get_input_embeddings().weight.shape[1], None)
        if check:
            weights = cheap_weights(model, device)
            with torch.no_grad(), running_on(model, weights, device), _watching(spec.blocks) as outputs:
                expected = probe_output(whole, device)
            output = outputs[0] if outputs else output
        vocabulary = len((model.get_output_embeddings() or model.get_input_embeddings()).weight)
        stages = _stages(spec, mesh, config, output) if mesh.pipeline.size > 1 else None
        # The other formats would round or unpack a weight anew for each rank's tokens.
        overlaps = not (config.model.float8 or spec.quantized)
        cuts = (
            split_layers(model, spec.blocks, Peers.of(mesh.tensor), overlaps) if mesh.tensor.size > 1 else {}
        )
        cuts |= split_recurrent_layers(model, mesh, overlaps) if mesh.sequence.size > 1 else {}
        experts = split_experts(model, Peers.of(mesh.expert)) if mesh.expert.size > 1 else {}
    placements = _place(model, cuts, experts, stages, mesh, config.engine == "fsdp")
    split = SplitLanguageModel(whole, mesh, stages, vocabulary)
    if check:
        with _refusing(model, mesh):
            _compare(split, {name: weights[name][at.slices] for name, at in placements.items()}, expected)
    if stages is None:
        return replace(spec, forward=split, placements=placements)
    stages.dtype = dtype
    _drop(model, [name for name, at in placements.items() if not at.is_held], dtype)
    blocks = [block for stage in stages.own for block in stages.blocks_of(stage)]
    return replace(spec, blocks=blocks, forward=split, placements=placements, stages=stages)


@contextmanager
def _refusing(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    sizes = mesh.degrees._asdict() | {"expert": mesh.expert.size}
    degrees = {axis: size for axis, size in sizes.items() if size > 1 and axis != "data"}
    with mesh.world.together():
        try:
            yield
        except Exception as error:  # Whatever an architecture's own code raises on its slices.
            logger.debug("The split fails", exc_info=True)
            reason = error if isinstance(error, UserError) else f"its code fails ({describe(error)[:200]})"
            named = " × ".join(f"parallel.{axis} {size}" for axis, size in degrees.items())
            raise UserError(
                f"{named} can't split this {type(model).__name__}: {reason}. "
                "Data parallelism always works, and docs/parallelism.md lists each family's splits"
            ) from None


def require_splittable(whole: LanguageModel, mesh: Mesh) -> None:
    if mesh.sequence.size == 1:
        return
    if not whole.path.uses_our_attention:
        raise UserError(
            "it isn't on the fast path, so it needs a row's tokens on one rank; "
            "parallel.pipeline keeps them so"
        )
    if mesh.tensor.size > 1 and not whole.path.fused_head:
        raise UserError("its output layer can't be fused with the loss; parallel.context doesn't need that")
    config = whole.model.config.get_text_config()
    counts = {("recurrent", *head_counts(layer)) for layer in recurrent_layers_of(whole.model)}
    if heads := getattr(config, "num_attention_heads", None):
        counts.add(("attention", heads, getattr(config, "num_key_value_heads", None) or heads))
    heads, kind = min((heads, kind) for kind, heads, _ in counts)
    if mesh.tensor.size > heads:
        raise UserError(f"it has {heads} {kind} heads, so parallel.tensor may be 1 to {heads}")
    most, kind, heads = min(
        (most_context_ranks(heads, key_heads, mesh.tensor.size), kind, heads)
        for kind, heads, key_heads in counts
    )
    if mesh.context.size > most:
        raise UserError(
            f"each rank needs one of its {heads} {kind} heads, so parallel.context may be 1 to {most}"
        )


def most_sequence_ranks(model: LanguageModel) -> int:
    """The most context and tensor ranks that a model takes together, or 0 if it doesn't take both splits."""
    try:
        heads = [head_counts(layer)[0] for layer in recurrent_layers_of(model.model)]
    except UserError:
        return 0
    heads += [shape.heads for shape in attention_shapes(model.model.config.get_text_config())]
    return min(heads, default=0) if model.path.is_fast else 0


@contextmanager
def _watching(blocks: Sequence[nn.Module]) -> Iterator[list[BlockOutput]]:
    outputs: list[BlockOutput] = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        hidden, further = (output, None) if torch.is_tensor(output) else (output[0], len(output) - 1)
        outputs.append(BlockOutput(hidden.shape[-1], further))

    hooks = [block.register_forward_hook(note) for block in blocks[:1]]
    yield outputs
    for hook in hooks:
        hook.remove()


def block_list(spec: ModelSpec, stages: int) -> nn.ModuleList:
    """The one that a pipeline of so many stages shares out."""
    lists = (each for each in spec.module.modules() if isinstance(each, nn.ModuleList))
    own = [block for block in spec.blocks if block not in prediction_layers(spec.module)]
    layers = next((each for each in lists if own and list(each) == own), None)
    if layers is None:
        raise UserError("its blocks share weights, or aren't one list")
    if stages > len(layers) + 1:
        raise UserError(
            f"its {len(layers)} blocks and its head make {len(layers) + 1} stages at most, "
            f"and parallel.pipeline × parallel.virtual_stages is {stages}"
        )
    return layers


def _stages(spec: ModelSpec, mesh: Mesh, config: Config, output: BlockOutput) -> Stages:
    model: Any = spec.module
    count = mesh.pipeline.size * config.parallel.virtual_stages
    layers = block_list(spec, count)
    further = prediction_layers(model)
    shares = share_blocks(*costs_by_block(model, spec.blocks, config.data.seq_len), count, len(further))
    return Stages(layers, model.get_input_embeddings(), shares, output, mesh.pipeline, further)


def _place(
    model: Any, cuts: Cuts, experts: Cuts, stages: Stages | None, mesh: Mesh, shards_over_experts: bool
) -> dict[str, Placement]:
    """Give each parameter its slice's shape. Ranks that shard a slice together aren't its copies."""

    @cache
    def copies(holders: tuple[int, ...], same_slice: Parts, is_expert: bool) -> Ranks:
        if shards_over_experts and not is_expert:
            parts = (groupby(part, lambda rank: rank // mesh.tensor.size) for part in same_slice)
            same_slice = tuple(tuple(some) for part in parts for _, some in part)
        across = {"pipeline": [holders]} if len(holders) > 1 else {}
        return mesh.holding(layer=same_slice, **across)

    everywhere, layer_ranks = range(mesh.pipeline.size), range(mesh.layer.size)
    holders = _pipeline_ranks(model, stages) if stages else {}
    placements = {}
    for name, parameter in model.named_parameters():
        shape, cut = tuple(parameter.shape), experts.get(parameter) or cuts.get(parameter)
        region = [range(size) for size in shape]
        same_slice: Parts = (tuple(layer_ranks),)
        if cut:
            # The split of the lower degree repeats along a layer's ranks.
            shares = cut.shares * (mesh.layer.size // len(cut.shares))
            region[cut.dim], same_slice = shares[mesh.layer.rank], _ranks_by_share(shares)
        held_by = tuple(sorted(holders.get(parameter, everywhere)))
        placements[name] = Placement(
            shape,
            tuple(region),
            copies(held_by, same_slice, parameter in experts),
            parameter.requires_grad,
            mesh.pipeline.rank in held_by,
            is_expert=parameter in experts,
        )
        if cut:
            set_storage(parameter, torch.empty(*map(len, region), device="meta"))
    return placements


@cache
def _ranks_by_share(shares: tuple[range, ...]) -> Parts:
    return tuple(
        tuple(at for at, share in enumerate(shares) if share == each) for each in dict.fromkeys(shares)
    )


def _pipeline_ranks(model: Any, stages: Stages) -> dict[nn.Parameter, set[int]]:
    """Those that hold each parameter. The few that are left out, such as the last norm's, are on all."""
    size = stages.ranks.size
    owners = [(model.get_input_embeddings(), 0), (model.get_output_embeddings() or model.score, size - 1)]
    owners += [(model.get_input_embeddings(), size - 1)] if prediction_layers(model) else []
    owners += [(block, stage % size) for stage in range(stages.count) for block in stages.blocks_of(stage)]
    holders: dict[nn.Parameter, set[int]] = {}
    for module, rank in owners:
        for parameter in module.parameters():
            holders.setdefault(parameter, set()).add(rank)
    return holders


def _compare(split: SplitLanguageModel, weights: dict[str, Tensor], expected: Tensor) -> None:
    """A pipeline's stages all run on each rank, so that none waits for one that has failed."""
    if split.stages:
        split.stages.rehearses = True
    with torch.no_grad(), running_on(split.model, weights, expected.device):
        difference = float((probe_output(split, expected.device) - expected).abs().max())
    if split.stages:
        split.stages.rehearses = False
    if not difference < TOLERANCE:
        raise UserError(f"its output would change, by {difference:.2g} on a test input")


def _drop(model: nn.Module, names: list[str], dtype: torch.dtype) -> None:
    """Another stage's parameters become plain meta tensors, whose shape and type can still be read."""
    absent = {model.get_parameter(name) for name in names}
    for module in model.modules():
        for name, parameter in list(module._parameters.items()):
            if parameter in absent:
                del module._parameters[name]
                vars(module)[name] = torch.empty_like(parameter, dtype=dtype)
