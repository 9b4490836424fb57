"""Each block's and parameter's gradient norm, weight size, update size and output size in one step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatrain.engines.updates import squared_norm
from megatrain.learning.layer_outputs import OutputSizes
from megatrain.learning.learner import Learner
from megatrain.learning.step import GlobalBatch
from megatrain.models.extending import replacing


class LayerStatistics:
    """A step's figures. Each rank sums squares over its own shards and tokens, and they meet only once."""

    def __init__(self, learner: Learner) -> None:
        engine = learner.engine
        self._learner, self._device = learner, engine.mesh.device
        self._shards = {
            name: shard
            for name, shard in engine.shards.items()
            if shard.layout.boxes and not shard.layout.is_replica
        }
        # On the host, since the device may have no room for another copy.
        self._before = {name: s.within(s.holder).to("cpu", copy=True) for name, s in self._shards.items()}
        self._gradients: dict[str, Tensor] = {}
        self._grad_norm: float | None = None
        self._outputs = OutputSizes(learner)
        self.blocks = list(learner.blocks)
        self.figures: dict[str, dict[str, float]] = {}
        """By the name of a block or parameter, in the model's order, once the step is over."""

    def before_update(self, batch: GlobalBatch) -> None:
        """In a step of several updates, the gradients and outputs are those of the first."""
        if self._grad_norm is None:
            self._outputs.measure(batch)
            self._gradients.clear()

    def after_update(self, grad_norm: float) -> None:
        if self._grad_norm is None:
            self._grad_norm = grad_norm

    def see_gradients(self, holders: Iterable[Tensor]) -> None:
        ready = set(holders) if self._grad_norm is None else set()
        for name, shard in self._shards.items():
            if shard.holder in ready and shard.holder.grad is not None:
                self._gradients[name] = self._squares(shard.within(shard.holder.grad.contiguous()))

    def finish(self) -> None:
        """Collective."""
        engine, zero = self._learner.engine, self._squares(torch.zeros(0))
        own = [each for name in engine.shards for each in self._own_squares(name, zero)]
        totals = engine.mesh.world.all_reduce(torch.cat([torch.stack(own), self._outputs.sums.flatten()]))
        by_parameter, by_output = totals.cpu().split([len(own), len(totals) - len(own)])
        squares = dict(zip(engine.shards, by_parameter.view(-1, 3), strict=True))
        sizes = {name: math.prod(shard.shape) for name, shard in engine.shards.items()}
        # Engines show the gradient clipped or loss-scaled, so only each layer's share of it is used.
        whole = float(by_parameter[::3].sum())
        members: dict[str, list[str]] = {name: [name] for name in squares}
        for block in self.blocks:
            if inside := [name for name in squares if name.startswith(f"{block}.")]:
                members[block] = inside
        figures: dict[str, dict[str, float]] = {}
        for layer, names in members.items():
            gradient, weight, update = torch.stack([squares[name] for name in names]).sum(0).tolist()
            size, figures[layer] = max(1, sum(sizes[name] for name in names)), {}
            if self._grad_norm is not None:
                norm = self._grad_norm if math.isfinite(self._grad_norm) else math.nan
                figures[layer]["grad_norm"] = norm * math.sqrt(gradient / whole if whole else 0)
            figures[layer] |= {"weight_rms": math.sqrt(weight / size), "update_rms": math.sqrt(update / size)}
        for layer, (total, count) in zip(self._outputs.names, by_output.view(-1, 2).tolist(), strict=True):
            if count:
                figures.setdefault(layer, {})["output_rms"] = math.sqrt(total / count)
        places = {path: at for at, (path, _) in enumerate(engine.module.named_modules())}
        order = sorted(figures, key=lambda name: _place(name, places))
        self.figures = {name: figures[name] for name in order}

    def _own_squares(self, name: str, zero: Tensor) -> list[Tensor]:
        """The sums of squares of this rank's part of the gradient, the weights and the update."""
        if (shard := self._shards.get(name)) is None:
            return [zero] * 3
        weights = shard.within(shard.holder)
        update = self._before.pop(name).to(weights.device, torch.float32).sub_(weights)
        return [self._gradients.get(name, zero), self._squares(weights), self._squares(update)]

    def _squares(self, values: Tensor) -> Tensor:
        return squared_norm([values], self._device)


@contextmanager
def layer_statistics(learner: Learner) -> Iterator[LayerStatistics]:
    """Collective. It measures the step that is taken within the block, and changes nothing about it."""
    statistics, optimizer = LayerStatistics(learner), learner.engine.optimizer
    assert optimizer is not None
    with (
        replacing(learner, "observers", (*learner.observers, statistics)),
        replacing(optimizer, "observers", (*optimizer.observers, statistics.see_gradients)),
    ):
        yield statistics
    statistics.finish()


def _place(name: str, places: dict[str, int]) -> tuple[int, bool]:
    """A block comes just before its own parameters."""
    return (places[name], False) if name in places else (places.get(name.rpartition(".")[0], 0), True)
