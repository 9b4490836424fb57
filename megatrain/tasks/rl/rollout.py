"""Sampling completions for a rank's prompts, and scoring them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from megatrain.config.rl import RlConfig
from megatrain.config.schema import Config
from megatrain.data.chat.rows import PromptRow
from megatrain.distributed.seeds import derive_seed
from megatrain.inference.interface import Completion, Request, Sampler, SamplingRules
from megatrain.inference.reply_text import opened_block, reply_text
from megatrain.tasks.rl.advantages import Floats, has_signal, overlong_penalties
from megatrain.tasks.rl.rewards.samples import Sample
from megatrain.tasks.rl.rewards.weighted_sum import Rewards, RewardScores
from megatrain.training.task import GlobalBatch


@dataclass(frozen=True)
class Rollout:
    """A rank's samples, one prompt's group after another."""

    samples: list[Sample]
    scores: RewardScores
    prompt_indices: list[int]
    """Each group's place in the global batch."""
    group_size: int

    def groups(self, values: Floats) -> Floats:
        """One value for each sample, as a row for each group."""
        return values.reshape(-1, self.group_size)

    def indexed(self) -> Iterator[tuple[int, Sample]]:
        for position, sample in enumerate(self.samples):
            yield self.prompt_indices[position // self.group_size], sample

    def __add__(self, other: "Rollout") -> "Rollout":
        indices = self.prompt_indices + other.prompt_indices
        return Rollout(self.samples + other.samples, self.scores + other.scores, indices, self.group_size)

    def with_signal(self) -> list[int]:
        """The prompts whose completions' rewards differ."""
        groups = zip(self.prompt_indices, self.groups(self.scores.total), strict=True)
        return [index for index, rewards in groups if has_signal(rewards)]

    def of_prompts(self, indices: list[int]) -> "Rollout":
        """Those prompts' groups, with their total rewards alone."""
        kept = np.repeat(np.isin(self.prompt_indices, indices), self.group_size)
        scores = replace(self.scores, total=self.scores.total[kept], by_name={})
        return Rollout(list(compress(self.samples, kept)), scores, indices, self.group_size)

    def with_overlong_penalty(self, rl: RlConfig) -> "Rollout":
        if not rl.overlong_buffer:
            return self
        lengths = np.array([len(sample.completion.log_probs) for sample in self.samples], np.float64)
        penalties = overlong_penalties(lengths, rl.max_new_tokens, rl.overlong_buffer)
        total = self.scores.total + rl.overlong_penalty * penalties
        by_name = self.scores.by_name | {"overlong_penalty": penalties}
        return replace(self, scores=replace(self.scores, total=total, by_name=by_name))


class Rollouts:
    def __init__(
        self, config: Config, sampler: Sampler, rewards: Rewards, tokenizer: Any, stop_ids: list[int]
    ) -> None:
        self._seed, self._rl = config.seed, config.rl
        self._sampler, self._rewards, self._tokenizer = sampler, rewards, tokenizer
        self._rules = SamplingRules(
            config.rl.max_new_tokens, tuple(stop_ids), config.rl.temperature, config.rl.top_k, config.rl.top_p
        )

    def for_training(self, batch: GlobalBatch) -> Rollout:
        """Collective. A sample's randomness comes from the seed, the step, its prompt's place and its own."""
        members = range(self._rl.group_size)
        seeds = [
            [derive_seed(self._seed, "sample", batch.step, index, j) for j in members]
            for index in batch.indices
        ]
        return self._collect(batch, seeds, self._rules, steps_done=batch.step - 1)

    def for_evaluation(self, batch: GlobalBatch) -> Rollout:
        """Collective. One completion each, with the same randomness at every step."""
        seeds = [[derive_seed(self._seed, "evaluation", *row.input_ids.tolist())] for row in batch.rows]
        rules = replace(self._rules, temperature=self._rl.eval_temperature)
        return self._collect(batch, seeds, rules, steps_done=batch.step)

    def _collect(
        self, batch: GlobalBatch, seeds: list[list[int]], rules: SamplingRules, steps_done: int
    ) -> Rollout:
        requests = [Request(row.input_ids, own) for row, own in zip(batch.rows, seeds, strict=True)]
        groups = zip(batch.rows, batch.origins, self._sampler.sample(requests, rules), strict=True)
        samples = [sample for row, origin, group in groups for sample in self._samples(row, origin, group)]
        group_size = len(seeds[0]) if seeds else self._rl.group_size
        return Rollout(samples, self._rewards.score(samples, steps_done), batch.indices, group_size)

    def _samples(self, row: PromptRow, origin: str, group: list[Completion]) -> Iterator[Sample]:
        written = row.prompt if isinstance(row.prompt, str) else str(row.prompt[-1].get("content", ""))
        opened = opened_block(self._tokenizer, row.input_ids, written)
        for completion in group:
            text = reply_text(self._tokenizer, completion, row.input_ids if opened else None)
            yield Sample(row, origin, completion, opened + text)
