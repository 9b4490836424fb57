"""The rows that RL's updates train on, and the two ways that a model goes over them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain.config.rl import RlConfig
from megatrain.kernels.packing import Group, Ids, Mask, Packed, to_device
from megatrain.learning.language_task import LanguageTask
from megatrain.learning.learner import Learner
from megatrain.learning.task import GlobalBatch, RowSize, SkipCheck, StepResult
from megatrain.tasks.rl.advantages import Floats
from megatrain.tasks.rl.rollout import Rollout

_not_computed = partial(np.zeros, 0)


@dataclass
class Episode:
    """One completion. The arrays of floats have a value for each of its sampled ids, the targets."""

    prompt: Ids
    prompt_index: int
    ids: Ids
    sampler_log_probs: Floats
    weight: int
    """Its part of the number that the summed loss is divided by."""
    token_weight: float
    """What each token's loss counts in the sum; 0 for a completion that is masked."""
    advantages: Floats = field(default_factory=_not_computed)
    old_log_probs: Floats = field(default_factory=_not_computed)
    """The trainer's log-probabilities before the step's first update, unless that is its only one."""
    reference_log_probs: Floats = field(default_factory=_not_computed)
    old_values: Floats = field(default_factory=_not_computed)
    returns: Floats = field(default_factory=_not_computed)
    prompt_cost: int = 0
    """The prompt's tokens that a forward pass spends on it."""
    sampled: Mask | None = None
    """Which of its ids the model wrote, if that isn't all of them."""

    @property
    def length(self) -> int:
        return len(self.sampler_log_probs)

    @property
    def loss_mask(self) -> Mask:
        return np.ones(len(self.ids), np.bool_) if self.sampled is None else self.sampled


def episodes_of(rollout: Rollout, config: RlConfig) -> list[Episode]:
    episodes = []
    for index, sample in rollout.indexed():
        completion, length = sample.completion, len(sample.completion.log_probs)
        weight, token_weight = {
            "sequence": (1, 1 / length),
            "token": (length, 1.0),
            "constant": (1, 1 / config.max_new_tokens),
        }[config.average]
        log_probs = completion.log_probs.astype(np.float64)
        episodes.append(Episode(sample.row.input_ids, index, completion.ids, log_probs, weight, token_weight))
        episodes[-1].sampled = completion.sampled
        if config.mask_truncated and completion.truncated:
            mask(episodes[-1], config)
    return episodes


def mask(episode: Episode, config: RlConfig) -> None:
    """A masked completion still counts in an average over completions, but not in one over tokens."""
    episode.token_weight = 0.0
    if config.average == "token":
        episode.weight = 0


class EpisodeTask(LanguageTask):
    """What the policy and the value model share."""

    dropout = False
    shares_prompts = True
    learner: Learner

    def measure_row(self, row: Episode) -> RowSize:
        return RowSize(row.weight, row.prompt_cost + len(row.ids), row.length)

    def filler_row(self) -> Episode:
        ids, zero = np.zeros(1, np.int64), np.zeros(1)
        return Episode(ids, -1, ids, zero, 0, 0.0, zero, zero, zero, zero, zero)

    def collate(self, rows: list[Episode]) -> Packed:
        groups = [
            Group(group[0].prompt, [each.ids for each in group], [each.loss_mask for each in group])
            for group in _by_prompt(rows)
        ]
        return replace(self.learner.model.pack_groups(groups, self.runtime.mesh.device), rows=rows)

    def joined(self, batch: Packed, name: str) -> Tensor:
        """The episodes' named field at every target, on the device."""
        parts = [np.broadcast_to(getattr(episode, name), episode.length) for episode in batch.rows]
        return to_device(np.concatenate(parts).astype(np.float32), self.runtime.mesh.device)

    def annotate(self, episodes: list[Episode], name: str, compute: Callable[[Packed], Tensor]) -> None:
        """Collective. Set each episode's named field to its part of `compute`'s result for a micro-batch."""
        results = self.learner.map(self._batch_of(episodes), compute)
        if episodes:
            ends = np.cumsum([episode.length for episode in episodes])
            parts = np.split(torch.cat(results).double().cpu().numpy(), ends[:-1])
            for episode, values in zip(episodes, parts, strict=True):
                setattr(episode, name, values)

    def update(
        self, episodes: list[Episode], active: list[Episode], lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        """Collective. Only `active` episodes run; the others have no gradient, but count in the average."""
        batch, weight = self._batch_of(active), self._batch_of(episodes).weight
        batch = replace(batch, weight=max(1, weight), micro_batches=max(1, batch.micro_batches))
        return self.learner.train(batch, lr, skip_reason)

    def _batch_of(self, episodes: list[Episode]) -> GlobalBatch:
        model = self.learner.model

        def sharers(group: list[Episode]) -> int:
            is_rescaled = model.scaling.affects(len(group[0].prompt) + max(len(each.ids) for each in group))
            return len(group) if model.path.isolation == "packed" and not is_rescaled else 1

        rows = [
            replace(episode, prompt_cost=-(-len(episode.prompt) // sharers(group)))
            for group in _by_prompt(episodes)
            for episode in group
        ]
        return self.learner.batch_of(rows, [row.prompt_index for row in rows], step=0)


def _by_prompt(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """An environment may give the episodes of one record different prompts."""
    groups = itertools.groupby(episodes, key=lambda episode: (episode.prompt_index, episode.prompt.tobytes()))
    return [list(group) for _, group in groups]
