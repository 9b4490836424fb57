"""A step's rows on the busiest rank, each as long as the settings allow."""

import math
from dataclasses import dataclass

import numpy as np

from megatrain.config.schema import Config
from megatrain.kernels.packing import Group
from megatrain.learning.language_task import StepPlan
from megatrain.learning.learner import AUTO_TOKENS, MicroBatchLimits

MOST_TOKENS = {"cpu": AUTO_TOKENS["cpu"], "cuda": 32768}
"""The most tokens that a device takes in an automatic micro-batch. Larger matrix products run no faster."""


def automatic_limits(config: Config, device: str) -> MicroBatchLimits:
    """The most that `train.micro_batch_size: auto` takes, whatever the run's own setting is."""
    holders = config.parallel.context * config.parallel.tensor if device == "cuda" else 1
    return MicroBatchLimits.automatic(config.parallel, MOST_TOKENS[device] * holders)


@dataclass(frozen=True)
class Rows:
    """What micro-batches are cut from: packed rows, conversations, pairs, or RL's completions."""

    count: int
    """The rows in one update."""
    prompt: int
    answers: tuple[int, ...]
    """The lengths of one row's answers, all of whose tokens are targets."""
    per_prompt: int = 1
    """Rows that share one computation of their prompt."""

    @classmethod
    def of(cls, step: StepPlan, shares_prompts: bool) -> "Rows":
        return cls(step.rows, step.prompt, step.answers, step.per_prompt if shares_prompts else 1)

    @property
    def tokens(self) -> int:
        """One row's tokens, as the micro-batch limits count them."""
        return math.ceil(self.prompt / self.per_prompt) + sum(self.answers)

    def allowed_by(self, limits: MicroBatchLimits) -> int:
        return max(1, int(min(self.count, limits.most_rows(self.count), limits.tokens / self.tokens)))

    def micro_batches(self, rows: int) -> int:
        return math.ceil(self.count / rows)

    def sizes_worth_trying(self, limits: MicroBatchLimits) -> list[int]:
        """The smallest micro-batch that gives each number of micro-batches, in rising order."""
        most = self.allowed_by(limits)
        return sorted({math.ceil(self.count / self.micro_batches(rows)) for rows in range(1, most + 1)})

    def groups(self, rows: int) -> list[Group]:
        """A micro-batch of so many rows. One that cuts through a prompt's completions holds a prompt more."""
        is_aligned = rows % self.per_prompt == 0 or self.per_prompt % rows == 0
        prompts = math.ceil(rows / self.per_prompt) + (not is_aligned)
        answers = [np.zeros(length, np.int64) for length in self.answers]
        return [
            Group(np.zeros(self.prompt, np.int64), answers * len(members))
            for members in np.array_split(np.arange(rows), prompts)
        ]


def rows_per_rank(config: Config, ranks: int) -> int:
    return math.ceil(max([config.train.batch_size, *config.train.batch_ramp.values()]) / ranks)
