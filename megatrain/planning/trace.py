"""A micro-batch's activations from start to end, by running the real model on fake tensors.

Only the first block and one of each kind after it run. The rest repeat what their kind did.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from megatrain.engines.root import Root
from megatrain.kernels import attention, fused_loss
from megatrain.kernels.divergence import Divergence, Prediction
from megatrain.kernels.packing import Group, Packed, pack_groups
from megatrain.models.blocks import tune_block
from megatrain.models.hf.internals import traceable_groups
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.models.language_model import LanguageModel
from megatrain.planning.live_memory import LiveMemory, fake_tensors
from megatrain.planning.models import PlannedModel, silenced

Work = Literal["forward", "backward", "reduce"]

EMBEDDING = -1
"""The place before the first block. The head's is the number of blocks."""


class Phase(NamedTuple):
    work: Work
    """`reduce` is when backward hands a block's gradients, or the root's, to the engine."""
    place: int
    activations: float
    """The activations at their highest, with the gradients that backward holds."""


class Change(NamedTuple):
    """How the live bytes change during a phase."""

    rise: float
    net: float


Changes = dict[tuple[Work, int], Change]


class Tracer:
    def __init__(self, model: PlannedModel, dtype: torch.dtype, device: str) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._forward = model.spec.forward or LanguageModel(model.model, model.path)
        blocks = model.blocks
        self._stand_in = [index and blocks.index(block, 1) for index, block in enumerate(blocks)]
        self._places = range(EMBEDDING, len(blocks) + 1)
        self._mode = fake_tensors()
        self._parameters = self._make_fake()
        self.has_failed = False
        """The model's shapes depend on its values, so its activations come from a formula."""

    def training(self, groups: Sequence[Group], checkpointing: str) -> list[Phase]:
        return list(phases_of(self.changes(groups, checkpointing), self._places))

    def inference(self, groups: Sequence[Group]) -> float:
        """The most that a pass without gradients holds."""
        return max(phase.activations for phase in phases_of(self.changes(groups, None), self._places))

    def changes(self, groups: Sequence[Group], checkpointing: str | None) -> Changes:
        if not self.has_failed:
            try:
                return self._for_every_block(self._trace(groups, checkpointing))
            except Exception:  # Each architecture fails on a tensor without values in its own way.
                self.has_failed = True
        tokens = sum(len(prompt) + sum(map(len, answers)) for prompt, answers, _ in groups)
        return _by_formula(
            self._model, tokens // self._model.mesh.context.size, self._dtype.itemsize, checkpointing
        )

    def _make_fake(self) -> dict[nn.Parameter, int]:
        """The parameters that will run, each with its place."""
        blocks = self._model.modules
        places = {inner: index for index, block in enumerate(blocks) for inner in block.modules()}
        fakes: dict[nn.Parameter, nn.Parameter] = {}
        found = {}
        for owner in self._model.model.modules():
            place = places.get(owner, EMBEDDING)
            if place != EMBEDDING and self._stand_in[place] != place:
                continue
            for name, meta in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                with self._mode:
                    fake = nn.Parameter(torch.empty(meta.shape, dtype=self._dtype), meta.requires_grad)
                setattr(owner, name, fakes.setdefault(meta, fake))
                found[fakes[meta]] = place
        return found

    def _trace(self, groups: Sequence[Group], checkpointing: str | None) -> Changes:
        model, recorder = self._model, _Recorder(len(self._model.modules))
        recorder.memory.ignore(list(self._parameters))
        with ExitStack() as stack:
            for block in model.modules:
                stack.callback(setattr, block, "forward", block.forward)
                tune_block(block, checkpointing or "none", False)
            root = Root(model.model, model.modules)
            for index, block in enumerate(model.modules):
                forward = block.forward if self._stand_in[index] == index else None
                block.forward = partial(recorder.run_block, index, forward)
            for parameter, place in self._parameters.items():
                if parameter.requires_grad:
                    hook = partial(recorder.take_gradient, place)
                    stack.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            stack.enter_context(fused_loss.planning_for(self._device))
            stack.enter_context(traceable_groups())
            stack.enter_context(silenced(logging.ERROR))
            with self._mode, recorder.memory, torch.set_grad_enabled(checkpointing is not None):
                shares_prompts = model.path.isolation == "packed" and model.head != "next_token"
                packed = _for_short_scans(pack_groups(groups, torch.device("cpu"), shares_prompts), model)
                teacher = self._teachers_prediction(packed)  # Held until backward ends.
                loss = root(partial(self._loss, packed, teacher))
                if checkpointing is not None:
                    recorder.begin("backward", len(model.modules))
                    loss.backward()
                return recorder.finish()

    def _teachers_prediction(self, packed: Packed) -> Prediction | None:
        if (teacher := self._model.teacher) is None:
            return None
        peers = self._model.mesh.sequence
        held_by = packed.host_sources // -(-len(packed.input_ids_T) // peers.size)
        targets = int((held_by == peers.rank).sum())
        weight_VE = torch.empty(teacher.model.get_output_embeddings().weight.shape, dtype=self._dtype)
        if not teacher.path.fused_head:
            return Prediction(weight_VE.new_empty(targets, len(weight_VE)), None)
        return Prediction(weight_VE.new_empty(targets, weight_VE.shape[1]), fused_loss.Head(weight_VE))

    def _loss(self, packed: Packed, teacher: Prediction | None) -> Tensor:
        if teacher:
            return self._forward.divergence_loss(packed, teacher, Divergence("jsd"))["loss"]
        if self._model.head == "next_token":
            return self._forward.next_token_loss(packed)["loss"]
        if self._model.head == "values":
            return self._forward.values(packed, packed.sources_N).sum()
        return self._forward.score(packed).log_probs_N.sum()

    def _for_every_block(self, traced: Changes) -> Changes:
        stand_ins = dict(enumerate(self._stand_in))
        return {
            (work, place): change
            for work in get_args(Work)
            for place in self._places
            if (change := traced.get((work, stand_ins.get(place, place))))
        }


def phases_of(changes: Changes, places: range) -> Iterator[Phase]:
    """The phases of a pass forward through these places, and back."""
    level = 0.0
    order: list[tuple[Work, int]] = [("forward", place) for place in places]
    for place in reversed(places):
        order += [("backward", place), ("reduce", place)]
    for work, place in order:
        if change := changes.get((work, place)):
            yield Phase(work, place, level + change.rise)
            level += change.net


def _for_short_scans(packed: Packed, model: PlannedModel) -> Packed:
    """Scans loop over chunks, or in the first Mamba over tokens. Short documents take as much memory."""
    layers = recurrent_layers(model.model) if model.path.isolation == "hybrid" else []
    lengths = [16 if hasattr(each, "dt_proj") else getattr(each, "chunk_size", 256) for each in layers]
    return attention.in_chunks(packed, max(lengths)) if lengths else packed


class _Recorder:
    def __init__(self, blocks: int) -> None:
        self.memory, self._blocks = LiveMemory(), blocks
        self._changes: Changes = {}
        self._phase: tuple[Work, int] = ("forward", EMBEDDING)
        self._start = 0
        self._output: Any = None

    def begin(self, work: Work, place: int) -> None:
        if (work, place) != self._phase and (work, place) not in self._changes:
            self.finish()
            self._phase = work, place
            self._start = self.memory.peak = self.memory.now

    def finish(self) -> Changes:
        self._changes[self._phase] = Change(self.memory.peak - self._start, self.memory.now - self._start)
        return self._changes

    def run_block(self, index: int, forward: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        """A block that doesn't run gives the output of the last that did."""
        self.begin("forward", index)
        if forward:
            if index == 0:
                self._begin_backward_at(args, EMBEDDING)
            self._output = None
            self._output = forward(*args, **kwargs)
            self._begin_backward_at(self._output, index)
        output = self._output
        if index + 1 == self._blocks:
            self._output = None
            self.begin("forward", self._blocks)
        return output

    def take_gradient(self, place: int, parameter: Tensor) -> None:
        self.begin("reduce", place)
        parameter.grad = None

    def _begin_backward_at(self, values: Any, place: int) -> None:
        hidden = values[0] if isinstance(values, tuple | list) and values else values
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: self.begin("backward", place))


def _by_formula(model: PlannedModel, tokens: int, width: int, checkpointing: str | None) -> Changes:
    """A block keeps each matrix's input and output twice over, and the head its logits in fp32."""
    head, config = len(model.blocks), model.text_config
    hidden = tokens * config.hidden_size * width
    logits = 0 if model.head == "values" else tokens * config.vocab_size * 4
    trains = checkpointing is not None
    changes: Changes = {("forward", head): Change(3 * logits, logits * trains)}
    for index, block in enumerate(model.blocks):
        whole = 2 * tokens * width * sum(sum(shape[-2:]) for shape, _ in block.shapes if len(shape) > 1)
        kept = {
            None: 0,
            "none": whole,
            "selective": whole / 2,
        }.get(checkpointing, hidden)
        gradients = block.trained * width
        changes["forward", index] = Change(whole, kept)
        if trains:
            changes["backward", index] = Change(whole - kept + gradients, gradients - kept)
            changes["reduce", index] = Change(0, -gradients)
    if trains:
        gradients = model.root.trained * width
        changes["backward", head] = Change(2 * logits + gradients, gradients - logits)
        changes["reduce", EMBEDDING] = Change(0, -gradients)
    return changes
