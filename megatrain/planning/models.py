"""The models that a stage builds, as shapes without memory."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import nn
from transformers import PreTrainedConfig

from megatrain.building.build import meta_model
from megatrain.building.source import ModelSource
from megatrain.building.start import StartingModel, named_by
from megatrain.config.schema import Config, ModelConfig, OptimConfig, ParallelConfig
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.distributed.mesh import Mesh
from megatrain.engines.fsdp_units import shard_axis
from megatrain.errors import UserError
from megatrain.kernels.nf4 import BLOCK, BLOCK_BYTES
from megatrain.learning.language_task import LanguageTask, StepPlan
from megatrain.models.hf.architecture import build_model, find_blocks, text_backbone, without_dropout
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.hf.flops import FlopCounter, attention_shapes
from megatrain.models.hf.mtp import prediction_layers
from megatrain.models.hf.packed_layers import prepare_for_packing
from megatrain.models.hf.path_check import choose_path
from megatrain.models.hf.recurrent_heads import projection_widths
from megatrain.models.language_model import ForwardPath
from megatrain.models.lora import is_adapter
from megatrain.models.spec import ModelSpec
from megatrain.optim.muon import muon_matrices
from megatrain.optim.optimizers import ElementwiseRule
from megatrain.parallel.recurrent import recurrent_layers_of
from megatrain.planning.tower import ASSUMED, TowerCost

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
    """Each shape comes with whether it is trained."""
    stacks: int = 0
    """So many of the first shapes are experts'."""

    @classmethod
    def of(
        cls,
        parameters: Iterable[nn.Parameter],
        shares: Mapping[nn.Parameter, float] = {},
        experts: Container[nn.Parameter] = frozenset(),
    ) -> "GatherUnit":
        """A quantized weight counts as that share of its columns."""
        ordered = sorted(parameters, key=lambda each: each not in experts)
        shapes = ((tuple(each.shape) or (1,), shares.get(each, 1), each.requires_grad) for each in ordered)
        rounded = tuple(((*shape[:-1], math.ceil(shape[-1] * share)), t) for shape, share, t in shapes)
        return cls(rounded, sum(each in experts for each in ordered))

    @cached_property
    def parts(self) -> tuple["GatherUnit", "GatherUnit"]:
        """The experts, and the rest."""
        return GatherUnit(self.shapes[: self.stacks]), GatherUnit(self.shapes[self.stacks :])

    @cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.shapes)

    @cached_property
    def trained(self) -> int:
        return sum(math.prod(shape) for shape, trained in self.shapes if trained)

    @cached_property
    def largest_trained(self) -> int:
        return max((math.prod(shape) for shape, trained in self.shapes if trained), default=0)

    def padded(self, shards: tuple[int, int]) -> "GatherUnit":
        """FSDP rounds each parameter's rows up to a multiple of its part's shard count."""
        shapes = (
            (shape if shard_axis(shape, count) else (shape[0] + -shape[0] % count, *shape[1:]), trained)
            for part, count in zip(self.parts, shards, strict=True)
            for shape, trained in part.shapes
        )
        return GatherUnit(tuple(shapes), self.stacks)


class OptimizerCost(NamedTuple):
    states: float = 0
    """The optimizer's state and any moving average, as a multiple of the master weights."""
    muon_share: float = 0
    """Muon's share of the trained parameters."""
    largest_matrix: int = 0
    """A stack of experts is one for each."""

    @classmethod
    def of(cls, config: OptimConfig, spec: ModelSpec) -> "OptimizerCost":
        sizes = {name: p.numel() for name, p in spec.module.named_parameters() if p.requires_grad}
        sides = muon_matrices(config, spec)
        share = sum(sizes[name] for name in sides) / sum(sizes.values())
        states = sum(state.ndim for state in ElementwiseRule(config).blank_state(torch.zeros(2)).values())
        return cls(
            share + (1 - share) * states, share, max((m.rows * m.columns for m in sides.values()), default=0)
        )


class PlannedModel:
    def __init__(
        self,
        model: Any,
        optim: OptimConfig | None = None,
        head: Head = "scores",
        path: ForwardPath | None = None,
        build: Callable[[], Any] | None = None,
        quantized: Mapping[str, float] | None = None,
    ) -> None:
        """One without an optimizer is frozen. `build` makes it again, and is given for one that is split.

        `quantized` has such weights' sizes, as shares of those in the working precision.
        """
        self._quantized, self.parameters = quantized or {}, sum(each.numel() for each in model.parameters())
        self.head, self.path, self.build = head, path or ForwardPath(), build and cache(build)
        self.parallel, self.mesh = ParallelConfig(), Mesh(torch.device("cpu"))
        self.busiest_share = 1.0
        """The share of the arithmetic that a pipeline's busiest rank has."""
        self.regions = 0
        """The number of layers in all blocks that tensor ranks gather tokens for."""
        self.copied_share = {"fsdp": 0.0, "deepspeed": 0.0}
        """By engine, the share of a rank's trained parameters that other tensor or expert ranks hold too."""
        self.has_tables_apart = False
        """FSDP gathers its embeddings and its output layer only while they are needed."""
        self.teacher: PlannedModel | None = None
        """What a `divergence` is from."""
        self.text_config = model.config.get_text_config()
        if optim is None:
            model.requires_grad_(False)
        if build and self.path.uses_our_attention:  # Only then does Llama 4 route as other mixtures do.
            prepare_for_packing(model)
        self._take(model)
        self.optimizer = OptimizerCost.of(optim, self.spec) if optim else OptimizerCost()
        is_decoder = model.get_output_embeddings() or hasattr(model, "score")  # A reward model needn't be.
        self.flops = FlopCounter.of(model) if is_decoder else FlopCounter(4 * self.size, 0, {})
        self.experts = [mixture.experts.num_experts for mixture in find_mixtures(model)]
        """The number of experts in each layer that has some."""
        self.attention = Counter(attention_shapes(self.text_config))
        self.recurrent = Counter(projection_widths(layer) for layer in recurrent_layers_of(model))
        """The recurrent layers, by the features that their scan takes and gives."""

    def rebuilt(self) -> Self:
        """A copy with a model of its own, to split."""
        assert self.build
        other, model = copy.copy(self), _deep_copy(self.build())
        other._take(model if self.trained else model.requires_grad_(False))
        return other

    def as_split(self, spec: ModelSpec, mesh: Mesh) -> Self:
        """It takes over its model, which has been split for that rank."""
        self._take(spec.module)
        self.spec, self.mesh = spec, mesh
        inputs_cut = (
            at for name, at in spec.placements.items() if len(at.shape) == 2 and not is_adapter(name)
        )
        self.regions = sum(len(at.region[1]) < at.shape[1] for at in inputs_cut)
        self.copied_share = dict.fromkeys(self.copied_share, 0.0)
        for at in (each for each in spec.placements.values() if each.is_trained):
            size = math.prod(map(len, at.region))
            holders = {
                "deepspeed": mesh.layer.size,
                "fsdp": (mesh.layer if at.is_expert else mesh.tensor).size,
            }
            for engine, ranks in holders.items():
                self.copied_share[engine] += (
                    size / self.trained * (round(ranks * size / math.prod(at.shape)) > 1)
                )
        return self

    def as_part(
        self, parallel: ParallelConfig, root: GatherUnit, blocks: list[GatherUnit], busiest_share: float = 1.0
    ) -> Self:
        """What an engine is given of it. Its `flops` stay the whole model's."""
        part = copy.copy(self)
        part.parallel, part.busiest_share = parallel, busiest_share
        part._count(root, blocks)
        return part

    def _take(self, model: Any) -> None:
        self.model, self.modules = model, [*find_blocks(text_backbone(model)), *prediction_layers(model)]
        self.spec = ModelSpec(model, self.modules, lambda names: iter(()))
        inside = {parameter for block in self.modules for parameter in block.parameters()}
        outside = [parameter for parameter in model.parameters() if parameter not in inside]
        shares = {model.get_parameter(name): share for name, share in self._quantized.items()}
        experts = {each for mixture in find_mixtures(model) for each in mixture.experts.parameters()}
        blocks = [GatherUnit.of(block.parameters(), shares, experts) for block in self.modules]
        self._count(GatherUnit.of(outside), blocks)
        self.expanded = max(
            (each.numel() * (each.ndim - 1 + share) for each, share in shares.items()), default=0
        )
        """The most that is dequantized at once: a matrix, or both of a layer's stacks of experts."""
        ends = (model.get_input_embeddings(), model.get_output_embeddings() or getattr(model, "score", None))
        first, last = (set(layer.parameters()) if layer else set() for layer in ends)
        absent = {"first": last - first, "middle": first | last, "last": first - last}
        absent |= {"last": set()} if prediction_layers(model) else {}  # They read the embeddings.
        self.roots = {key: GatherUnit.of(p for p in outside if p not in absent[key]) for key in absent}
        """The parameters outside the blocks, by a rank's place in a pipeline."""

    def _count(self, root: GatherUnit, blocks: list[GatherUnit]) -> None:
        self.root, self.blocks, self.units = root, blocks, Counter([root, *blocks])
        self.size = sum(unit.size * count for unit, count in self.units.items())
        self.trained = sum(unit.trained * count for unit, count in self.units.items())
        self.largest_trained = max(unit.largest_trained for unit in self.units)


def _deep_copy(model: nn.Module) -> nn.Module:
    """`deepcopy` would spend most of its time on each module's dozen empty tables of hooks."""
    values = (value for module in model.modules() for value in vars(module).values())
    empty = (value for value in values if isinstance(value, dict | set) and not value)
    return copy.deepcopy(model, {id(value): value.copy() for value in empty})


@dataclass
class RunModels:
    policy: PlannedModel
    """The model that the run is for."""
    step: StepPlan
    plan_step: Callable[[int], StepPlan]
    """It plans the step of a rank with another number of rows."""
    also_trained: list[PlannedModel] = field(default_factory=list)
    frozen: list[PlannedModel] = field(default_factory=list)
    """The reference, if it is a model of its own, teachers and reward models."""
    policy_is_reference: bool = False
    """The policy with its adapters off is the reference."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed."""
    tower: TowerCost | None = None

    @property
    def learners(self) -> list[PlannedModel]:
        return [self.policy, *self.also_trained]


def planned_models(task: LanguageTask, config: Config, rows: int, width: int) -> RunModels:
    """It asks the task, for a rank with so many rows. It reads configs and the tokenizer, and no weights.

    `width` is the working precision's, in bytes.
    """
    start, notes = starting_model(config, task.chat)
    if running := getattr(task, "start", None):  # It has seen the weights, which may call for more to train.
        start = replace(start, has_new_tokens=start.has_new_tokens or running.has_new_tokens, mtp=running.mtp)
    task = task.for_planning(config, start)
    step = task.plan_step(rows)

    @cache
    def path_of(of: StartingModel, scalar_head: bool) -> ForwardPath:
        return _forward_path(of.architecture, scalar_head, config.model)

    def quantized(of: StartingModel, model: Any) -> dict[str, float]:
        return dict.fromkeys(of.quantized_names(model), BLOCK_BYTES / BLOCK / width)

    def learner(of: LanguageTask, head: Head) -> PlannedModel:
        path = path_of(of.start, of.scalar_head)
        model, head = of.model(), "values" if of.scalar_head else head
        planned = PlannedModel(model, config.optim, head, path, of.model, quantized(of.start, model))
        planned.has_tables_apart = bool(of.tables_apart(model, path))
        return planned

    def frozen_model(of: StartingModel) -> PlannedModel:
        build = partial(meta_model, of, dropout=False, adapters=False)
        model = build()
        return PlannedModel(model, path=path_of(of, False), build=build, quantized=quantized(of, model))

    has_reference = task.uses_reference and not task.policy_is_reference
    frozen = [frozen_model(each) for each in [start] * has_reference + [*task.frozen_starts().values()]]
    frozen += [_reward_model(path, config.model.trust_remote_code) for path in step.reward_models]
    policy, others = learner(task, step.output), [learner(each, "scores") for each in step.also_trained]
    if config.optim.average:  # It is in fp32, whatever the master weights are in.
        copies = 2 if config.precision == "pure_bf16" else 1
        policy.optimizer = policy.optimizer._replace(states=policy.optimizer.states + copies)
    models = RunModels(policy, step, task.plan_step, others, frozen, task.policy_is_reference, notes)
    if task.takes_images and start.sees_images and (tower := TowerCost.of(start.architecture, config)):
        models.tower = tower
        notes.append(ASSUMED)
    if step.output == "divergence":
        policy.teacher = frozen[0]
    if config.model.fast_path and not models.policy.path.is_fast:
        notes.append(
            "This architecture can't take the whole fast path, and is planned on its own slower one."
        )
    return models


def _reward_model(path: str, trusted: bool) -> PlannedModel:
    with named_by("rl.reward"):
        architecture = ModelSource(path, ModelConfig(trust_remote_code=trusted)).architecture()
    return PlannedModel(build_model(without_dropout(architecture), True, trusted))


def starting_model(config: Config, chat: bool) -> tuple[StartingModel, list[str]]:
    """The tokenizer may grow the embeddings, which then train even under LoRA."""
    settings, source = config.model, ModelSource.for_run(config)
    try:
        revision = None if settings.tokenizer else source.revision
        load_tokenizer(settings.tokenizer or source.location, revision, settings.trust_remote_code)
    except UserError:
        note = "The tokenizer can't be loaded here, and is taken to add no tokens."
        return StartingModel.of(config, chat, source, tokenizes=False), [note]
    return StartingModel.of(config, chat, source), []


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
