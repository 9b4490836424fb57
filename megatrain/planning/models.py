"""The models that a stage builds, as shapes without memory."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from megatrain.checkpoint.model_source import ModelSource
from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.schema import Config, ModelConfig, OptimConfig
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.engines.fsdp import shard_axis
from megatrain.errors import UserError
from megatrain.models.hf.architecture import (
    build_model,
    find_blocks,
    text_backbone,
    without_dropout,
)
from megatrain.models.hf.flops import FlopCounter
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath
from megatrain.models.spec import ModelSpec
from megatrain.optim.muon import muon_matrices
from megatrain.optim.optimizers import ElementwiseRule
from megatrain.training.language_task import LanguageTask, StepPlan

Head = Literal["next_token", "scores", "values", "divergence"]

# None of these decides which forward path a model can take, and at full size the check would need gigabytes.
_SHRUNK = {
    "num_hidden_layers": 4,
    "vocab_size": 512,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
}
_WIDTHS = ("hidden_size", "num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class GatherUnit:
    """Parameters that an engine gathers and reduces together: a block's, or all those outside the blocks."""

    shapes: tuple[tuple[tuple[int, ...], bool], ...]
    """Each with whether it is trained."""

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> "GatherUnit":
        return cls(tuple((tuple(each.shape) or (1,), each.requires_grad) for each in parameters))

    @cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.shapes)

    @cached_property
    def trained(self) -> int:
        return sum(math.prod(shape) for shape, trained in self.shapes if trained)

    @cached_property
    def largest_trained(self) -> int:
        return max((math.prod(shape) for shape, trained in self.shapes if trained), default=0)

    def padded(self, shards: int) -> "GatherUnit":
        """As FSDP holds it: each parameter's rows rounded up to a multiple of the shard count."""
        return GatherUnit(
            tuple(
                (shape if shard_axis(shape, shards) else (shape[0] + -shape[0] % shards, *shape[1:]), trained)
                for shape, trained in self.shapes
            )
        )


class OptimizerCost(NamedTuple):
    states: float = 0
    """Its state, as a multiple of the master weights."""
    muon_share: float = 0
    """Of the trained parameters."""
    largest_matrix: int = 0

    @classmethod
    def of(cls, config: OptimConfig, spec: ModelSpec) -> "OptimizerCost":
        sizes = {name: p.numel() for name, p in spec.module.named_parameters() if p.requires_grad}
        matrices = [sizes[name] for name in muon_matrices(config, spec)]
        share = sum(matrices) / sum(sizes.values())
        states = sum(state.ndim for state in ElementwiseRule(config).blank_state(torch.zeros(2)).values())
        return cls(share + (1 - share) * states, share, max(matrices, default=0))


class PlannedModel:
    def __init__(
        self,
        model: Any,
        optim: OptimConfig | None = None,
        head: Head = "scores",
        path: ForwardPath | None = None,
    ) -> None:
        """One without an optimizer is frozen."""
        self.model, self.head, self.path = model, head, path or ForwardPath()
        self.teacher: PlannedModel | None = None
        """What a `divergence` is from."""
        self.text_config = model.config.get_text_config()
        if optim is None:
            model.requires_grad_(False)
        self.modules = find_blocks(text_backbone(model))
        self.spec = ModelSpec(model, self.modules, lambda names: iter(()))
        self.optimizer = OptimizerCost.of(optim, self.spec) if optim else OptimizerCost()
        inside = {parameter for block in self.modules for parameter in block.parameters()}
        self.blocks = [GatherUnit.of(block.parameters()) for block in self.modules]
        self.root = GatherUnit.of(parameter for parameter in model.parameters() if parameter not in inside)
        self.units = Counter([self.root, *self.blocks])
        self.size = sum(unit.size * count for unit, count in self.units.items())
        self.trained = sum(unit.trained * count for unit, count in self.units.items())
        self.largest_trained = max(unit.largest_trained for unit in self.units)
        is_decoder = model.get_output_embeddings() or hasattr(model, "score")  # A reward model needn't be.
        self.flops = FlopCounter.of(model) if is_decoder else FlopCounter(4 * self.size, 0, {})


@dataclass
class RunModels:
    policy: PlannedModel
    """The model that the run is for."""
    step: StepPlan
    also_trained: list[PlannedModel] = field(default_factory=list)
    frozen: list[PlannedModel] = field(default_factory=list)
    """The reference, if it is a model of its own, teachers and reward models."""
    policy_is_reference: bool = False
    """With its adapters off."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed."""

    @property
    def learners(self) -> list[PlannedModel]:
        return [self.policy, *self.also_trained]


def planned_models(task: LanguageTask, config: Config, rows: int) -> RunModels:
    """It asks the task, for a rank with so many rows. It reads configs and the tokenizer, and no weights."""
    start, notes = _starting_model(config, task.chat)
    if running := getattr(task, "start", None):  # It has seen the weights, which may call for more to train.
        start.has_new_tokens |= running.has_new_tokens
    task, trusted = task.for_planning(config, start), config.model.trust_remote_code
    step = task.plan_step(rows)

    def learner(of: LanguageTask, head: Head) -> PlannedModel:
        path = _forward_path(of.start.architecture, of.scalar_head, config.model)
        return PlannedModel(of.model(), config.optim, "values" if of.scalar_head else head, path)

    starts = [start] * (task.uses_reference and not task.policy_is_reference) + [
        *task.frozen_starts().values()
    ]
    frozen = [each.meta_model(dropout=False, adapters=False) for each in starts]
    frozen += [build_model(_reward_model(path, trusted), True, trusted) for path in step.reward_models]
    policy, others = learner(task, step.output), [learner(each, "scores") for each in step.also_trained]
    models = RunModels(policy, step, others, list(map(PlannedModel, frozen)), task.policy_is_reference, notes)
    if step.output == "divergence":
        policy.teacher = models.frozen[0]
        policy.teacher.path = _forward_path(starts[0].architecture, False, config.model)
    if config.model.fast_path and not models.policy.path.is_fast:
        notes.append(
            "This architecture can't take the whole fast path, and is planned on its own slower one."
        )
    return models


def _reward_model(path: str, trust_remote_code: bool) -> PreTrainedConfig:
    settings = ModelConfig(trust_remote_code=trust_remote_code)
    try:
        return without_dropout(ModelSource(path, settings).architecture())
    except UserError as error:
        raise UserError(f"rl.reward: {str(error).removeprefix('model.path: ')}") from None


def _starting_model(config: Config, chat: bool) -> tuple[StartingModel, list[str]]:
    """The tokenizer may grow the embeddings, which then train even under LoRA."""
    settings, source = config.model, ModelSource.for_run(config)
    try:
        revision = None if settings.tokenizer else source.revision
        load_tokenizer(settings.tokenizer or source.location, revision, settings.trust_remote_code)
    except UserError:
        note = "The tokenizer can't be loaded here, and is taken to add no tokens."
        return StartingModel(config, chat, source, tokenizes=False), [note]
    return StartingModel(config, chat, source), []


def _forward_path(architecture: PreTrainedConfig, scalar_head: bool, settings: ModelConfig) -> ForwardPath:
    """The run's own start-up check, on a small copy of the architecture."""
    build = partial(build_model, scalar_head=scalar_head, trust_remote_code=settings.trust_remote_code)
    for narrow in (True, False):
        # Not every architecture survives shrinking, and each fails in its own way.
        with suppress(Exception), silenced(logging.WARNING):
            return choose_path(_shrunk(architecture, narrow), build, torch.device("cpu"), settings.fast_path)
    return ForwardPath("padded", fused_head=False)  # The one that needs most memory.


def _shrunk(architecture: PreTrainedConfig, narrow: bool) -> PreTrainedConfig:
    """`narrow` leaves it one key head, of the same size and with as many query heads as before."""
    small = copy.deepcopy(architecture)
    text = small.get_text_config()
    text.pad_token_id = None
    sizes = {key: vars(text).get(text.attribute_map.get(key, key)) for key in (*_SHRUNK, *_WIDTHS)}
    known = {key: size for key, size in sizes.items() if isinstance(size, int)}
    factor = known.get("num_key_value_heads", known.get("num_attention_heads", 1)) if narrow else 1
    for key, size in known.items():
        setattr(text, key, size // factor if key in _WIDTHS else min(size, _SHRUNK[key]))
    return small


@contextmanager
def silenced(level: int) -> Iterator[None]:
    """What libraries say about a stand-in model would mislead about the real one."""
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)
