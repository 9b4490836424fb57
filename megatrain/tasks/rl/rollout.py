"""Sampling completions for a rank's prompts, and scoring them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, compress, groupby
from operator import add
from typing import Any

import numpy as np

from megatrain.building.start import StartingModel
from megatrain.config.rl import RlConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Batch
from megatrain.data.chat.rows import PromptRow
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.seeds import derive_seed
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.reply_text import opened_block, reply_text
from megatrain.learning.task import GlobalBatch
from megatrain.tasks.rl.advantages import Floats, has_signal, overlong_penalties
from megatrain.tasks.rl.rewards.samples import Sample
from megatrain.tasks.rl.rewards.weighted_sum import Rewards, RewardScores
from megatrain.tasks.rl.tools.dialogue import Dialogue, Dialogues

Prompts = GlobalBatch | Batch[Any]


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
        """The groups of those prompts, with their total rewards alone."""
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


@dataclass(frozen=True)
class Order:
    """What a sampler is asked for a rank's prompts."""

    requests: list[Request]
    rules: SamplingRules
    prompts: list[tuple[PromptRow, str]]
    """Each completion's prompt, and that prompt's origin."""
    indices: list[int]
    group_size: int
    dialogues: list[Dialogue]
    """Each completion's episode, in a run with tools."""


class Rollouts:
    """The way from prompts to requests, and from the sampler's answers to a rollout. It is collective.

    Ranks that split a model share out their prompts, and each gets the whole rollout. So a tool or a reward
    runs once for a completion, and needn't be deterministic.
    """

    def __init__(
        self, config: Config, start: StartingModel, rewards: Rewards, dialogues: Dialogues | None, mesh: Mesh
    ) -> None:
        self._seed, self._rl, self._tokenizer = config.seed, config.rl, start.tokenizer
        self._rewards, self._dialogues = rewards, dialogues
        self._world, self._replica = mesh.world, mesh.replica
        rl, stop_ids = config.rl, tuple(start.stop_token_ids)
        self._rules = SamplingRules(rl.max_new_tokens, stop_ids, rl.temperature, rl.top_k, rl.top_p)

    def for_training(self, prompts: Prompts, step: int) -> Order:
        """A sample's randomness comes from the seed, the step, its prompt's place and its own."""
        members = range(self._rl.group_size)
        seeds = [
            [derive_seed(self._seed, "sample", step, index, j) for j in members] for index in prompts.indices
        ]
        return self._order(prompts, seeds, self._rules, len(members))

    def for_evaluation(self, prompts: Prompts) -> Order:
        """Each prompt gets one completion, with the same randomness at every step."""
        seeds = [[derive_seed(self._seed, "evaluation", *row.input_ids.tolist())] for row in prompts.rows]
        return self._order(prompts, seeds, replace(self._rules, temperature=self._rl.eval_temperature), 1)

    def score(self, order: Order, groups: list[list[Completion]], steps_done: int) -> Rollout:
        pairs = zip(order.prompts, chain.from_iterable(groups), strict=True)
        samples = [self._sample(*prompt, completion) for prompt, completion in pairs]
        if self._dialogues:
            with self._world.together():
                samples = self._dialogues.with_tool_use(order.dialogues, samples)
        scores = self._rewards.score(samples, steps_done)
        if self._dialogues:
            samples = self._dialogues.release(order.dialogues, samples)
        own = Rollout(samples, scores, order.indices, order.group_size)
        return reduce(add, self._replica.gather_objects(own))

    def _order(self, prompts: Prompts, seeds: list[list[int]], rules: SamplingRules, size: int) -> Order:
        share = self._replica.share_of(len(prompts.rows))
        seeds, indices = seeds[share], prompts.indices[share]
        own = list(zip(prompts.rows[share], prompts.origins[share], strict=True))
        repeated = [prompt for prompt in own for _ in range(size)]
        if not self._dialogues:
            requests = [Request(row.input_ids, each) for (row, _), each in zip(own, seeds, strict=True)]
            return Order(requests, rules, repeated, indices, size, [])
        with self._world.together():
            dialogues, requests = self._dialogues.begin(repeated), []
        for number, group_seeds in enumerate(seeds):
            pairs = zip(dialogues[number * size : (number + 1) * size], group_seeds, strict=True)
            # An environment may give the episodes of one record different prompts.
            for _, alike in groupby(pairs, key=lambda pair: pair[0].row.input_ids.tobytes()):
                members, their_seeds = zip(*alike, strict=True)
                partners = [partial(self._dialogues.answer, member) for member in members]
                requests.append(Request(members[0].row.input_ids, their_seeds, partners))
        return Order(requests, rules, [(d.row, d.origin) for d in dialogues], indices, size, dialogues)

    def _sample(self, row: PromptRow, origin: str, completion: Completion) -> Sample:
        opened = opened_block(self._tokenizer, row.input_ids, row.last_text)
        text = reply_text(self._tokenizer, completion, row.input_ids if opened else None)
        return Sample(row, origin, completion, opened + text)
