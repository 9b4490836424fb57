"""Rollouts on servers, sampled ahead of their steps on a schedule that doesn't depend on timing.

A version is the weights as they are before the step of that number.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.data.batch import Batch, Loader
from megatrain.distributed.seeds import seeded
from megatrain.distributed.shards import Shard
from megatrain.health.stopping import StopAgreed
from megatrain.inference.interface import Completion
from megatrain.inference.server.sampler import Check, Interrupted, LogProbs, ServerSampler
from megatrain.kernels.packing import Ids
from megatrain.learning.learner import Learner
from megatrain.learning.task import GlobalBatch
from megatrain.tasks.rl.rollout import Order, Prompts, Rollouts

logger = logging.getLogger(__name__)

_PREFIX = "lagged/"
_NO_PROMPTS = GlobalBatch(0, [], [], 0, 0)
Groups = list[list[Completion]]
Shards = dict[str, Shard]


def version_for(step: int, max_lag: int) -> int:
    """Weights never change under an episode, so the steps that are sampled at once share a version."""
    together = max(1, (max_lag + 1) // 2)
    last = -(-step // together) * together
    return max(1, last - max_lag)


class Lookahead:
    """A loader whose next batches can be seen. Only taking one moves the run's place in the data."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._seen = loader, deque[Batch[Any]]()

    def __iter__(self) -> Iterator[Batch[Any]]:
        return self

    def __next__(self) -> Batch[Any]:
        return self._seen.popleft() if self._seen else next(self._loader)

    def peek(self, ahead: int) -> Prompts:
        with suppress(Exception):  # The loader raises it again, when that batch's step comes.
            while len(self._seen) < ahead:
                self._seen.append(next(self._loader))
        return self._seen[ahead - 1] if len(self._seen) >= ahead else _NO_PROMPTS

    def close(self) -> None:
        self._loader.close()


@dataclass(frozen=True)
class _InFlight:
    order: Order
    groups: Future[Groups]
    version: int


class Overlap:
    """The rollouts that are on the servers or due there. Its public methods are collective."""

    def __init__(
        self,
        config: Config,
        rollouts: Rollouts,
        servers: ServerSampler,
        learner: Learner,
        check: tuple[Ids, LogProbs],
    ) -> None:
        self._config, self._rollouts, self._learner = config, rollouts, learner
        kinds = list(dict.fromkeys(filter(None, map(_adapted_kind, learner.engine.shards))))
        self._servers, self._check = servers, Check(*check, kinds, self._with_noise)
        self._published: int | None = None
        self._in_flight: dict[int, _InFlight] = {}
        self._kept: dict[int, Shards] = {}
        """The versions that may sample steps still to come. Checkpoints hold them, to sample those again."""

    def sample_now(self, order: Order, step: int) -> Groups:
        """It samples with the model's present weights, which are those before `step`."""
        with _stopping_the_run():
            self._publish(step, step)
            return self._servers.wait(self._servers.submit(order.requests, order.rules))

    def take(self, batch: GlobalBatch, loader: Lookahead) -> tuple[Order, Groups, int]:
        """The step's rollout and its lag. Before it returns, the later ones that are due have been begun."""
        now, max_lag, train = batch.step, self._config.rl.max_lag, self._config.train
        with _stopping_the_run():
            for step in range(now, min(now + max_lag, train.max_steps or now + max_lag) + 1):
                is_listed = any(first <= step <= last for first, last in train.skip_batches)
                if step not in self._in_flight and version_for(step, max_lag) <= now and not is_listed:
                    self._begin(step, now, loader.peek(step - now) if step > now else batch)
            own = self._in_flight[now]
            groups = self._servers.wait(own.groups)
        self._in_flight = {step: each for step, each in self._in_flight.items() if step > now}
        oldest = version_for(now + 1, max_lag)
        self._kept[now] = self._learner.copy_weights()
        self._kept = {version: each for version, each in self._kept.items() if version >= oldest}
        return own.order, groups, now - own.version

    def checkpoint_shards(self) -> Shards:
        return {
            f"{_PREFIX}{version}/{name}": s
            for version, each in self._kept.items()
            for name, s in each.items()
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        versions = {int(key.split("/")[1]) for key in checkpoint.shapes if key.startswith(_PREFIX)}
        self._kept = {version: self._learner.copy_weights() for version in sorted(versions)}
        checkpoint.load_into(self.checkpoint_shards(), _PREFIX)

    @contextmanager
    def _with_noise(self, kind: str, size: float) -> Iterator[None]:
        noisy = self._learner.copy_weights()
        for name in [name for name in noisy if _adapted_kind(name) == kind]:
            with seeded(torch.device("cpu"), self._config.seed, "probe", name):
                noise = size * torch.randn(noisy[name].shape)
            for box in noisy[name].boxes:
                box.values.add_(noise[box.slices])
        with self._learner.with_weights(noisy):
            yield

    def _begin(self, step: int, now: int, prompts: Prompts) -> None:
        # Skipped steps change no weights, so the next version that exists is the same one.
        wanted = version_for(step, self._config.rl.max_lag)
        version = min((each for each in self._kept if each >= wanted), default=now)
        order = self._rollouts.for_training(prompts, step)
        self._publish(version, now)
        self._in_flight[step] = _InFlight(order, self._servers.submit(order.requests, order.rules), version)

    def _publish(self, version: int, now: int) -> None:
        if version == self._published:
            return
        is_first, self._published = self._published is None, None
        with self._learner.with_weights(self._kept[version]) if version != now else nullcontext():
            self._servers.publish(version, self._check)
        self._published = version
        longest = self._config.data.seq_len + self._config.rl.max_new_tokens
        if is_first and (limit := self._servers.shortest_limit()) < longest:
            logger.warning(
                "A server cuts sequences off at %d tokens, and ours may have %d; raise its --max-model-len.",
                *(limit, longest),
            )


def _adapted_kind(name: str) -> str | None:
    """A layer's name within its block, if this is the factor of its adapter that starts at zero."""
    found = re.fullmatch(r"(?:.*\.\d+\.)?(.*)\.lora_(?:B|embedding_A)\..*", name)
    return found[1] if found else None


@contextmanager
def _stopping_the_run() -> Iterator[None]:
    try:
        yield
    except Interrupted as reason:
        raise StopAgreed(str(reason)) from None
