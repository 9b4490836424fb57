"""Filling every shard of a model from its source or an initializer, and proving that none was missed."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.building.source import ModelSource
from megatrain.building.vocabulary import grown_table, table_sizes
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.seeds import seeded
from megatrain.distributed.shards import Shard
from megatrain.engines.engine import Engine
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError, listed
from megatrain.models import lora
from megatrain.models.hf.architecture import initial_weights, is_classifier
from megatrain.models.hf.file_layout import owner_names
from megatrain.models.hf.mtp import is_new
from megatrain.models.quantization import as_quantized, quantizable
from megatrain.models.spec import ModelSpec, Weights, persistent_buffers, set_storage
from megatrain.optim.scaling import Scale

# A layer's stack of experts can take 30 GB, and a rank has no room for others' beside the one that it drew.
_BROADCAST_ELEMENTS = 2**28


@dataclass(frozen=True)
class StartingWeights:
    """The first value of each tensor of a `transformers` model, as a task has changed it.

    The source gives what it has. Adapters, a new scalar head and new prediction layers are drawn, and what
    the task added keeps the task's value. The rest is drawn only if the source has no weights at all.
    """

    source: ModelSource
    construct: Callable[[], Any]
    """It builds the architecture's own meta model, without adapters or a task's changes."""
    parameters: Mapping[str, torch.Size]
    buffers: Mapping[str, torch.Size]
    given: Mapping[str, Tensor]
    """The values of the parameters that the task made itself."""
    config: Config
    device: torch.device
    key: str
    """The setting that names the source, for errors."""
    scales: Mapping[str, Scale] = field(default_factory=dict)
    """µP's changes to what the initializer draws."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        source: ModelSource,
        construct: Callable[[], Any],
        config: Config,
        device: torch.device,
        key: str,
    ) -> Self:
        """It takes the values of the parameters that have any, and leaves those on the meta device."""
        parameters = dict(model.named_parameters())
        given = {name: each.detach() for name, each in parameters.items() if not each.is_meta}
        for name in given:
            set_storage(parameters[name], torch.empty(given[name].shape, device="meta"))
        shapes, buffers = (
            {name: tensor.shape for name, tensor in each.items()}
            for each in (parameters, persistent_buffers(model))
        )
        return cls(source, construct, shapes, buffers, given, config, device, key)

    def __call__(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        seed = self.config.seed
        for name in names:
            if lora.is_adapter(name) and not lora.weight_under(name):
                yield name, lora.initial_adapter(name, self.parameters[name], seed)
        waiting = {lora.name_in_base(name): name for name in names if not lora.is_adapter(name)}
        magnitudes = {name: under for name in names if (under := lora.weight_under(name))}
        if self.source.has_weights and (waiting or magnitudes):
            for name, tensor in self._stored(dict(waiting), magnitudes):
                waiting.pop(lora.name_in_base(name), None)
                yield name, tensor
        for name in [name for name in waiting.values() if name in self.given]:
            yield waiting.pop(lora.name_in_base(name)), self.given[name]
        if waiting:
            model = self.construct()
            self._require_initializer(model, [each for each in waiting if waiting[each] in self.parameters])
            for plain, tensor in initial_weights(model, waiting, seed, self.device):
                if plain in self.scales:
                    with seeded(self.device, seed, "scaled", plain):
                        self.scales[plain].initialize(tensor)
                yield waiting[plain], tensor

    def fill(self, shards: Mapping[str, Shard]) -> list[str]:
        """It loads the shards whose bytes can be read straight from storage, and gives their names."""
        names = {lora.name_in_base(name): name for name in shards if not lora.is_adapter(name)}
        filled = self.source.fill(self.construct(), {plain: shards[name] for plain, name in names.items()})
        return [names[plain] for plain in filled]

    def drawn(self, names: Collection[str]) -> list[str]:
        """The names whose values the initializer gives, in the order in which it gives them."""
        if self.source.has_weights:
            return []
        known = (name for name, _ in self.construct().named_parameters())
        return [name for name in known if name in names and name not in self.given]

    def _stored(self, wanted: dict[str, str], magnitudes: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
        """What the source has of `wanted`, and DoRA's row lengths, which start from the source's weights."""
        model, shapes = self._with_additions(self.construct()), {**self.parameters, **self.buffers}
        owners, sizes = owner_names(model), table_sizes(model.config)
        quantized = quantizable(model) if magnitudes and self.config.model.quantize else {}
        for plain, tensor in self.source.read(
            model, {*wanted, *map(owners.__getitem__, magnitudes.values())}
        ):
            for name in [name for name, under in magnitudes.items() if owners[under] == plain]:
                weight = self._fitted(plain, tensor, model.get_parameter(plain).shape, sizes)
                weight = as_quantized(model, plain, weight) if quantized.get(plain) else weight
                layer = model.get_submodule(magnitudes[name].removesuffix(".weight"))
                yield name, lora.initial_magnitudes(layer, weight).view(shapes[name])
            if own := wanted.pop(plain, None):
                yield own, self._fitted(plain, tensor, shapes.get(own, tensor.shape), sizes)

    def _with_additions(self, model: Any) -> Any:
        """The source may be an earlier result of the same task, which has the task's tensors too."""
        known = model.state_dict().keys()
        for name, shape in {**self.parameters, **self.buffers}.items():
            if lora.is_adapter(name) or (plain := lora.name_in_base(name)) in known:
                continue
            owner, (*path, leaf) = model, plain.split(".")
            for part in path:
                if getattr(owner, part, None) is None:
                    setattr(owner, part, nn.Module())
                owner = getattr(owner, part)
            blank = torch.empty(shape, device="meta")
            setattr(owner, leaf, nn.Buffer(blank) if name in self.buffers else nn.Parameter(blank))
        return model

    def _fitted(self, name: str, tensor: Tensor, shape: torch.Size, sizes: Collection[int]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        if tensor.ndim and tensor.shape[1:] == shape[1:] and shape and len(tensor) < shape[0] in sizes:
            return grown_table(tensor, shape[0])
        raise UserError(
            f"{self.key}: {name} is {list(tensor.shape)} there, but the model needs {list(shape)}; "
            "check model.overrides, or set model.from_scratch"
        )

    def _require_initializer(self, model: Any, names: list[str]) -> None:
        known = dict(model.named_parameters())
        if added := [name for name in names if name not in known]:
            raise UserError(
                f"the task's model() gives no values to {listed(added)}, which the starting model doesn't "
                "have; make new parameters on the CPU, and leave the model's own under their names"
            )
        if names and self.source.has_weights:
            has_new_head = not is_classifier(self.source.architecture())
            stored = [name for name in names if not is_new(model, name)]
            if missing := [name for name in stored if not (has_new_head and name.startswith("score."))]:
                raise UserError(f"{self.key}: the model has no weights for {listed(missing)}")


def is_frozen_part_stored(spec: ModelSpec, engine: Engine, checkpoint: Checkpoint) -> bool:
    """No source has a plain module's frozen weights, so checkpoints do. They leave out LoRA's base."""
    stored = {key.partition("model/")[2] for key in checkpoint.shapes}
    return spec.forward is None or engine.frozen_shards.keys() <= stored


def fill(engine: Engine, weights: Weights, names: Collection[str] | None = None) -> None:
    """Collective. It fills this rank's shards of those names, or all, with two whole tensors at a time."""
    shards, world = weight_shards(engine, with_frozen=True), engine.mesh.world
    shards = shards if names is None else {name: shards[name] for name in names}
    drawn: list[str] = []
    with world.patiently():
        waiting = {name: shard for name, shard in shards.items() if shard.boxes}
        if shards and isinstance(weights, StartingWeights):
            drawn = weights.drawn(shards) if world.size > 1 else []
            for name in (*drawn, *weights.fill(shards)):
                waiting.pop(name, None)
        for name, whole in weights(dict(waiting).keys()):
            waiting.pop(name).fill_from(whole)
        # A buffer that nothing gives keeps its constructor's value. A parameter has no such value.
        if missed := waiting.keys() - persistent_buffers(engine.module).keys():
            raise RuntimeError(f"nothing gave a starting value to {listed(sorted(missed))}")
    _draw_in_turn(engine.mesh, weights, {name: shards[name] for name in drawn})
    if names is None:
        engine.refresh()


def _draw_in_turn(mesh: Mesh, weights: Weights, shards: dict[str, Shard]) -> None:
    """A value depends on the seed and its name alone, so one rank draws it for all."""
    names, world = list(shards), mesh.world
    own = weights(set(names[world.rank :: world.size]))
    for first in range(0, len(names), world.size):
        turn = names[first : first + world.size]
        with world.together():
            mine = next(own)[1].to(mesh.device, torch.float32) if world.rank < len(turn) else None
        for sender, name in enumerate(turn):
            _broadcast_into(shards[name], mine if sender == world.rank else None, sender, mesh)


def _broadcast_into(shard: Shard, whole: Tensor | None, sender: int, mesh: Mesh) -> None:
    """Only the sender has the `whole` tensor. The others hold a few of its rows at a time."""
    count, *row = shard.shape or (1,)
    step = max(1, _BROADCAST_ELEMENTS // max(1, math.prod(row)))
    for first in range(0, count, step):
        if whole is None:
            rows = torch.empty(min(step, count - first), *row, device=mesh.device)
        else:
            rows = torch.atleast_1d(whole)[first : first + step]
        dist.broadcast(rows, group=mesh.world.device_group, group_src=sender)
        shard.fill_rows(first, rows)
