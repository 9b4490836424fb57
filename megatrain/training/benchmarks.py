"""`eval.benchmarks` in a run: loaded before the model, and scored with each evaluation."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from megatrain.config.schema import Config, EvalConfig
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError
from megatrain.evaluation.requests import Answerer, Answers, Generation, Requests
from megatrain.learning.language_task import LanguageTask
from megatrain.learning.learner import Learner
from megatrain.learning.task import Task

if TYPE_CHECKING:
    from megatrain.evaluation.harness import Suite

_MOST_GATHERED = 4e9
"""A model with more parameters generates its answers on the shards."""
_FEWEST_TOKENS = 256


def check_benchmark_dir(settings: EvalConfig) -> None:
    if settings.benchmark_dir and not (folder := Path(settings.benchmark_dir).expanduser()).is_dir():
        raise UserError(f"eval.benchmark_dir: there is no folder {folder}")


def load_suite(task: Task, config: Config) -> "Suite":
    if not isinstance(task, LanguageTask) or task.scalar_head:
        raise UserError("eval.benchmarks are for a model that predicts tokens; remove the key")
    if find_spec("lm_eval") is None:
        raise UserError("eval.benchmarks need lm-evaluation-harness: pip install 'megatrain[benchmarks]'")
    check_benchmark_dir(config.eval)
    from megatrain.evaluation.harness import Suite

    return Suite(config, task.tokenizer, task.start.architecture)


class Benchmarks:
    """The first rank holds the harness's tasks, and every rank their token ids."""

    def __init__(self, task: Task, config: Config, mesh: Mesh) -> None:
        """Collective."""
        world = mesh.world
        self._task, self._config, self._world = cast(LanguageTask, task), config, world
        with world.together():
            self._suite = suite = load_suite(task, config) if world.is_first else None
        (likelihoods, generations), directions = world.broadcast(
            suite and (suite.requests, suite.higher_is_better)
        )
        self._requests = Requests(likelihoods, [Generation(*each) for each in generations])
        self.higher_is_better: dict[str, bool | None] = directions
        with world.together():
            self._gathers = bool(generations) and self._gathers_weights(mesh)

    def _gathers_weights(self, mesh: Mesh) -> bool:
        """Whether answers are generated from a whole copy. A split model can't generate on its shards."""
        size, device = sum(each.numel() for each in self._task.model().parameters()), mesh.device
        if not mesh.splits_model:
            return size <= _MOST_GATHERED and self._config.rl.sampler != "sharded"
        if device.type == "cuda" and 2 * size > torch.cuda.get_device_properties(device).total_memory:
            raise UserError(
                "eval.benchmarks: a split model writes answers from a whole copy, which this GPU can't hold; "
                "score those tasks with `megatrain eval` and no split"
            )
        return True

    def attach(self, learner: Learner) -> None:
        """Collective, before the random generators are set."""
        self._learner, self._sampler = learner, None
        if self._requests.generations:
            self._sampler = self._task.sampler_of(learner, self._config.rl.max_sequences, self._gathers)

    def answers(self, check_stop: Callable[[], None] = lambda: None) -> Answers:
        """Collective."""
        task, learner = self._task, self._learner
        tokens = min(
            learner.limits.tokens, max(_FEWEST_TOKENS, learner.limits.rows * self._config.data.seq_len)
        )
        parts = learner.model, learner.engine, task.runtime.mesh, self._sampler, task.tokenizer
        return Answerer(*parts, task.start.stop_token_ids, tokens, check_stop).answer(self._requests)

    def scores(self, check_stop: Callable[[], None]) -> dict[str, float]:
        """Collective."""
        answers, suite = self.answers(check_stop), self._suite
        return self._world.on_rank_zero(lambda: suite.scores(answers) if suite else {})
