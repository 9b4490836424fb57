"""The size of each block's and matrix's output, from a forward pass of its own.

Hooks in the training pass would recompile the blocks, run again under recomputation, and see dropout's masks,
which differ between layouts.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatrain.data.collate import map_tensors
from megatrain.distributed import fingerprints
from megatrain.engines.updates import squared_norm
from megatrain.kernels.packing import Packed, to_device
from megatrain.learning.learner import Learner
from megatrain.learning.step import GlobalBatch
from megatrain.models.blocks import uncompiled
from megatrain.models.hf.architecture import base_model
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.hf.packed_layers import Documents
from megatrain.models.lora import is_adapter
from megatrain.parallel.collectives import Peers, all_gather

_MOST_LOGITS = 2**24


class OutputSizes:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._mesh, module = learner, learner.engine.mesh, learner.engine.module
        self._modules = {name: module.get_submodule(name) for name in learner.blocks} | _matrices(learner)
        self._head: str | None = None
        if not learner.is_plain:
            model: Any = module
            # Stacked experts run in one call, so they have one output: the weighted sum for each token.
            experts = [f"{mixture.name}.experts" for mixture in find_mixtures(module)]
            self._modules |= {name: module.get_submodule(name) for name in experts}
            head = model.get_output_embeddings() or model.score
            path = next(path for path, each in module.named_modules() if each is head)
            name = next((name for name, each in self._modules.items() if each is head), f"{path}.weight")
            self._modules[name] = head
            # The fused loss never calls the output layer, and a scalar head sees only some tokens.
            if learner.model.path.fused_head or model.get_output_embeddings() is None:
                self._head = name
        self.names = list(self._modules)
        self.sums = torch.zeros(len(self.names), 2, dtype=torch.float64, device=self._mesh.device)
        """This rank's part of each output's sum of squares, and of its number of values."""
        self._sums = dict(zip(self.names, self.sums, strict=True))
        self._masks: dict[tuple[int, ...], Tensor] = {}
        self._is_past_blocks = False

    def measure(self, batch: GlobalBatch) -> None:
        """Collective."""
        self.sums.zero_()
        batch, slices = _without_padding(self._learner, batch) if self._learner.is_plain else (batch, None)
        # A replay of the step has no such pass, and must find the same fingerprints.
        with uncompiled(), fingerprints.taking(fingerprints.Fingerprints()):
            self._learner.infer_losses(batch, slices, self._watching)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        learner = self._learner
        inside = tuple(f"{block}." for block in learner.blocks)
        with ExitStack() as hooks:
            if not learner.is_plain:
                backbone = base_model(learner.model.model)
                hooks.enter_context(backbone.register_forward_pre_hook(self._start_pass))
                if self._head:
                    hooks.enter_context(backbone.register_forward_hook(self._run_head))
            for name, module in self._modules.items():
                if name != self._head:
                    is_outside = not (learner.is_plain or f"{name}.".startswith(inside))
                    hooks.enter_context(module.register_forward_hook(partial(self._see, name, is_outside)))
            yield

    def _start_pass(self, *_: Any) -> None:
        self._masks = _real_tokens(self._learner, self._learner.model.running)
        self._is_past_blocks = False

    def _see(self, name: str, is_outside: bool, module: nn.Module, _: Any, output: Any) -> None:
        self._is_past_blocks |= name in self._learner.blocks
        tensors = (each for each in tree_leaves(output) if torch.is_tensor(each) and each.is_floating_point())
        if (values := next(tensors, None)) is not None and (not is_outside or self._counts_here(module)):
            self._add(name, self._of_real_tokens(values.detach()))

    def _counts_here(self, module: nn.Module) -> bool:
        """Every pipeline stage runs what lies outside the blocks, but only one on the real values."""
        stages = self._learner.stages
        is_table = isinstance(getattr(module, "base_layer", module), nn.Embedding)
        has_no_block = stages is not None and not stages.shares[stages.running]
        if self._is_past_blocks or has_no_block:
            return not is_table and (stages is None or stages.running == stages.count - 1)
        return stages is None or stages.running == 0

    def _run_head(self, _: nn.Module, __: Any, output: Any) -> None:
        stages = self._learner.stages
        if self._head is None or (stages and stages.running < stages.count - 1):
            return
        head: Any = self._modules[self._head]
        hidden = self._of_real_tokens(all_gather(output.last_hidden_state, -2, Peers.of(self._mesh.tensor)))
        for part in hidden.flatten(0, -2).split(max(1, _MOST_LOGITS // max(1, len(head.weight)))):
            self._add(self._head, head(part.to(head.weight.dtype)))

    def _of_real_tokens(self, values: Tensor) -> Tensor:
        mask = self._masks.get(tuple(values.shape[:-1]))
        return values if mask is None else values[mask]

    def _add(self, name: str, values: Tensor) -> None:
        # Tensor ranks may hold the same key-value head, and some heads on more ranks than others.
        placement = self._learner.placements.get(name)
        copies = placement.copies.size if placement else 1
        self._sums[name][0] += squared_norm([values], self._mesh.device) / copies
        self._sums[name][1] += values.numel() / copies


def _matrices(learner: Learner) -> dict[str, nn.Module]:
    """The module that applies each matrix. An adapter's output counts as part of its layer's."""
    engine, found = learner.engine, {}
    for name, shard in (engine.shards | engine.frozen_shards).items():
        path, _, attribute = name.rpartition(".")
        if attribute == "weight" and not is_adapter(name):
            # A language model's convolutions have their tokens, and so their padding, along another axis.
            is_matrix = len(shard.shape) == 2 or (learner.is_plain and len(shard.shape) > 2)
            if is_matrix or isinstance(engine.module.get_submodule(path), nn.Linear):
                found[name] = engine.module.get_submodule(path.partition(".base_layer")[0])
    return found


def _real_tokens(learner: Learner, packed: Packed) -> dict[tuple[int, ...], Tensor]:
    """Which tokens are no padding, by each shape in which a layer may have this rank's tokens."""
    mesh, isolation = learner.engine.mesh, learner.model.path.isolation
    device, length = mesh.device, len(packed.input_ids_T)
    if isolation == "padded":
        lengths = [segment.end - segment.start for segment in packed.segments]
        masks = [torch.arange(max(lengths), device=device) < to_device(lengths, device)[:, None]]
    else:
        is_real = torch.arange(length, device=device) < packed.spans[-1][1]
        masks = [is_real.chunk(ranks.size)[ranks.rank][None] for ranks in (mesh.context, mesh.sequence)]
    masks += [each.flatten() for each in masks]
    if isolation == "hybrid":
        documents = Documents.of(packed)
        in_batches = torch.zeros_like(documents.to_batches, dtype=torch.bool)
        in_batches[documents.from_batches_T] = is_real
        parts = in_batches.split([rows * tokens for rows, tokens in documents.shapes])
        masks = [part.view(shape) for part, shape in zip(parts, documents.shapes, strict=True)] + masks
    by_shape = {tuple(mask.shape): mask for mask in masks}
    return {shape: mask for shape, mask in by_shape.items() if not mask.all()}


def _without_padding(learner: Learner, batch: GlobalBatch) -> tuple[GlobalBatch, list[slice]]:
    """Micro-batches whose rows have the same shapes, since only the task knows where it pads."""
    task, alike = learner.task, dict[tuple[torch.Size, ...], list[int]]()
    for place, row in enumerate(batch.rows):
        alike.setdefault(_shapes(task.collate([row])), []).append(place)
    order: list[int] = []
    slices = []
    for places in alike.values():
        parts = learner.limits.split([task.measure_row(batch.rows[place]).tokens for place in places])
        slices += [slice(len(order) + part.start, len(order) + part.stop) for part in parts]
        order += places
    rows, indices = ([each[place] for place in order] for each in (batch.rows, batch.indices))
    return replace(batch, rows=rows, indices=indices), slices


def _shapes(collated: Any) -> tuple[torch.Size, ...]:
    shapes = []

    def note(tensor: Tensor) -> Tensor:
        shapes.append(tensor.shape)
        return tensor

    map_tensors(note, collated)
    return tuple(shapes)
