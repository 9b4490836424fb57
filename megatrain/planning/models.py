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
from megatrain.checkpoint.starting_model import StartingModel, choose_trained
from megatrain.config.schema import Config, ModelConfig, OptimConfig
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.errors import UserError
from megatrain.models.hf.architecture import (
    build_model,
    find_blocks,
    load_architecture,
    text_backbone,
    without_dropout,
)
from megatrain.models.hf.flops import FlopCounter
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath
from megatrain.models.spec import ModelSpec
from megatrain.optim.muon import muon_matrices
from megatrain.optim.optimizers import ElementwiseRule

Head = Literal["next_token", "scores", "values"]

_HEADS: dict[str, Head] = {"pretrain": "next_token", "sft": "next_token", "reward": "values"}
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
        return GatherUnit(tuple(((rows + -rows % shards, *rest), t) for (rows, *rest), t in self.shapes))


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
    value: PlannedModel | None = None
    frozen: list[PlannedModel] = field(default_factory=list)
    """The reference, if it is a model of its own, and reward models."""
    policy_is_reference: bool = False
    """With its adapters off."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed."""

    @property
    def learners(self) -> list[PlannedModel]:
        return [self.policy, self.value] if self.value else [self.policy]


def planned_models(stage: str, config: Config) -> RunModels:
    """It reads configs and the tokenizer, and neither weights nor data."""
    architecture, has_new_tokens, notes = _starting_point(stage, config)
    head = _HEADS.get(stage, "scores")
    if head != "next_token":
        architecture = without_dropout(architecture)
    trusted = config.model.trust_remote_code

    def learner(described: PreTrainedConfig, head: Head) -> PlannedModel:
        model = build_model(described, head == "values", trusted)
        choose_trained(model, config.lora if config.lora.rank else None, has_new_tokens)
        return PlannedModel(
            model, config.optim, head, _forward_path(described, head == "values", config.model)
        )

    models = RunModels(learner(architecture, head), notes=notes)
    if (stage == "dpo" and config.dpo.loss != "simpo") or (stage == "rl" and config.rl.kl):
        models.policy_is_reference = bool(config.lora.rank) and not has_new_tokens
        if not models.policy_is_reference:
            models.frozen.append(PlannedModel(build_model(architecture, False, trusted)))
    if stage == "rl":
        paths = [reward.model for reward in config.rl.reward if reward.model]
        models.frozen += [
            PlannedModel(build_model(_other_model("rl.reward", path, trusted), True, trusted))
            for path in paths
        ]
        if config.rl.algorithm == "ppo":
            start = config.rl.ppo.value_model
            described = _other_model("rl.ppo.value_model", start, trusted) if start else architecture
            models.value = learner(described, "values")
    if config.model.fast_path and models.policy.path != ForwardPath():
        notes.append(
            "This architecture can't take the whole fast path, and is planned on its own slower one."
        )
    return models


def _other_model(key: str, path: str, trust_remote_code: bool) -> PreTrainedConfig:
    settings = ModelConfig(trust_remote_code=trust_remote_code)
    try:
        return without_dropout(load_architecture(ModelSource(path, settings).location, settings))
    except UserError as error:
        raise UserError(f"{key}: {str(error).removeprefix('model.path: ')}") from None


def _starting_point(stage: str, config: Config) -> tuple[PreTrainedConfig, bool, list[str]]:
    """The tokenizer may grow the embeddings, which then train even under LoRA."""
    settings, source = config.model, ModelSource.for_run(config)
    architecture = load_architecture(source.location, settings)
    try:
        revision = None if settings.tokenizer else settings.revision
        load_tokenizer(settings.tokenizer or source.location, revision, settings.trust_remote_code)
    except UserError:
        return architecture, False, ["The tokenizer can't be loaded here, and is taken to add no tokens."]
    model = StartingModel(config, chat=stage != "pretrain", source=source)
    return model.architecture, model.has_new_tokens, []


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
