"""All of a run's rewards, and their weighted sum."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from transformers.trainer_callback import TrainerState

from megatrain.building.origins import Origins
from megatrain.config.rl import RewardConfig
from megatrain.config.schema import Config
from megatrain.errors import UserError
from megatrain.learning.runtime import Runtime
from megatrain.tasks.rl.advantages import Floats
from megatrain.tasks.rl.rewards.functions import Context, RewardFunctions
from megatrain.tasks.rl.rewards.loading import FORMS, load_functions
from megatrain.tasks.rl.rewards.model import RewardModel
from megatrain.tasks.rl.rewards.samples import Sample

_ENVIRONMENT = "environment"


@dataclass(frozen=True)
class RewardScores:
    """One value for each sample, NaN where there is none."""

    total: Floats
    """The weighted sum of the rewards that a sample has."""
    by_name: dict[str, Floats]
    logged: Context

    def __add__(self, other: "RewardScores") -> "RewardScores":
        def joined(first: dict[str, list[Any]], second: dict[str, list[Any]]) -> dict[str, list[Any]]:
            return {name: first.get(name, []) + second.get(name, []) for name in first | second}

        logged = replace(
            self.logged,
            metrics=joined(self.logged.metrics, other.logged.metrics),
            extras=joined(self.logged.extras, other.logged.extras),
        )
        by_name = {name: np.r_[each, other.by_name[name]] for name, each in self.by_name.items()}
        return RewardScores(np.r_[self.total, other.total], by_name, logged)


class Rewards:
    def __init__(self, config: Config, environment_rewards: bool = False) -> None:
        """Finds every function and model, and loads no weights."""
        rewards = config.rl.reward
        if not (rewards or environment_rewards):
            raise UserError(f"rl.reward is not set; {FORMS}")
        by_name = dict(zip(_names(rewards), rewards, strict=True))
        functions = {name: each for name, each in zip(by_name, load_functions(rewards), strict=True) if each}
        self._functions = RewardFunctions(functions, config.rl.reward_timeout.amount)
        self._models = {name: RewardModel(each.model, config) for name, each in by_name.items() if each.model}
        self._weights = {name: reward.weight for name, reward in by_name.items()}
        if environment_rewards:
            if _ENVIRONMENT in by_name:
                raise UserError(
                    f"rl.reward: {_ENVIRONMENT} is the name of get_reward() in the log; set another `name`"
                )
            self._weights[_ENVIRONMENT] = 1.0
        self._max_steps = config.train.max_steps or 0

    def keep_models(self, origins: Origins) -> None:
        """Collective. A resume may name another reward model, as it may name another function."""
        for name, model in self._models.items():
            origins.enter(setting := f"rl.reward {name}", model.source, may_change=True)
            model.source = origins.keep(setting, model.source, "reward_model")

    def start(self, runtime: Runtime) -> None:
        self._mesh = runtime.mesh
        for model in self._models.values():
            model.start(runtime)

    def score(self, samples: Sequence[Sample], steps_done: int) -> RewardScores:
        """Collective. Each rank scores its own samples."""
        columns = self._mesh.world.gather(
            list({column for sample in samples for column in sample.row.columns})
        )
        state = TrainerState(global_step=steps_done, max_steps=self._max_steps)
        context = Context(sorted(set().union(*columns)), state)
        with self._mesh.world.together():
            found = self._functions.score(samples, context)
        found |= {name: model.score(samples) for name, model in self._models.items()}
        found.setdefault(_ENVIRONMENT, [sample.tools.reward for sample in samples if sample.tools])
        by_name = {name: np.array(found.get(name, []), dtype=np.float64) for name in self._weights}
        weighted = np.stack([by_name[name] * weight for name, weight in self._weights.items()])
        total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        return RewardScores(total, by_name, context)


def _names(rewards: list[RewardConfig]) -> list[str]:
    names, uses = [], Counter[str]()
    for reward in rewards:
        name = reward.name or (reward.function or PurePath(reward.model or "").name).rpartition(":")[2]
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return names
