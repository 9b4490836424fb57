"""Scoring the evaluation sets and benchmarks. The figures don't depend on the rank count."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import LoaderPlan
from megatrain.data.loaders import eval_sets, held_out_by_source
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.seeds import capture_generators, restore_generators
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.health.stopping import REASONS, StopAgreed
from megatrain.learning.learner import Learner
from megatrain.learning.task import GlobalBatch, means_of
from megatrain.training.benchmarks import Benchmarks
from megatrain.training.intake import Intake
from megatrain.training.reporting import bits_per_byte

_BYTES = "bytes of the targets"


class Evaluator:
    def __init__(
        self,
        learner: Learner,
        intake: Intake,
        config: Config,
        mesh: Mesh,
        benchmarks: Benchmarks | None,
        order: int | None = None,
        first_seq_len: int | None = None,
    ) -> None:
        self._order, self._first_seq_len = order, first_seq_len
        self._learner, self._intake, self._config, self._mesh = learner, intake, config, mesh
        self.sets, self._benchmarks = eval_sets(config.data), benchmarks
        with mesh.world.together():
            self._sources = held_out_by_source(config.data)

    def run(self, step: int, stop_request: Callable[[], str | None] = lambda: None) -> dict[str, Any]:
        """Collective. Training's random generators are left as they were."""
        with self._keeping_generators():
            metrics = self._losses(step, stop_request) if self.sets else {}
            if self._benchmarks:
                metrics |= self._benchmarks.scores(partial(self._check_stop, stop_request))
            return metrics

    def run_averaged(
        self, weights: Mapping[str, Shard], step: int, stop_request: Callable[[], str | None]
    ) -> dict[str, Any]:
        """Collective. The sets' figures for these weights, as `eval_loss_averaged/SET` and the like."""
        with self._keeping_generators(), self._learner.with_weights(weights):
            metrics = self._losses(step, stop_request)
        del metrics["eval_tokens"]
        return {"{}_averaged{}{}".format(*key.partition("/")): value for key, value in metrics.items()}

    def check_data(self, stop_request: Callable[[], str | None]) -> None:
        """Collective. It reads `data.eval` once, so that a bad record stops a run before it has trained."""
        with self._keeping_generators():
            for data in self.sets.values():
                if not data.held_out:  # That would be a pass over all the training data.
                    for _ in self._batches(data, 0, stop_request):
                        pass

    @contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        generators = capture_generators(self._mesh.device)
        try:
            yield
        finally:
            restore_generators(generators, self._mesh.device)

    def _check_stop(self, stop_request: Callable[[], str | None]) -> None:
        own = REASONS.index(reason) if (reason := stop_request()) else -1
        if (stop := self._mesh.world.reduce_integers([own], "max")[0]) >= 0:
            raise StopAgreed(REASONS[stop])

    def _losses(self, step: int, stop_request: Callable[[], str | None]) -> dict[str, Any]:
        by_set = {name: self._score(data, step, stop_request) for name, data in self.sets.items()}
        by_source = {name: self._score(data, step, stop_request) for name, data in self._sources.items()}
        for name in (name for name, part in by_set.items() if not part["weight"]):
            raise UserError(
                f"data.eval{name and '.' + name}: no row has a target; check the data and data.seq_len"
            )
        sums = {key: sum(part[key] for part in by_set.values()) for each in by_set.values() for key in each}
        weight, tokens, text_bytes = sums.pop("weight"), sums.pop("tokens"), sums.pop(_BYTES)
        metrics = {f"eval_{key}": mean for key, mean in means_of(sums, weight).items()}
        if text_bytes:
            metrics["eval_bits_per_byte"] = bits_per_byte(sums["loss"], text_bytes)
        parts = {name: part for name, part in (by_set | by_source).items() if name and part["weight"]}
        losses = {f"eval_loss/{name}": means_of(part, part["weight"])["loss"] for name, part in parts.items()}
        return metrics | {"eval_tokens": int(tokens)} | losses

    def _score(self, data: DataConfig, step: int, stop_request: Callable[[], str | None]) -> Counter[str]:
        task, sums, own_bytes = self._learner.task, Counter[str](), 0
        with closing(self._batches(data, step, stop_request)) as batches:
            for batch, targets in batches:
                sums.update(task.score_global_batch(self._learner, batch))
                sums.update(weight=batch.weight, tokens=targets)
                own_bytes += task.count_target_bytes(batch.rows)
        sums[_BYTES] = sum(each for (each,) in self._mesh.data.gather_integers([own_bytes]))
        return sums

    def _batches(
        self, data: DataConfig, step: int, stop_request: Callable[[], str | None]
    ) -> Generator[tuple[GlobalBatch, int], None, None]:
        """Each global batch that has any weight, with its number of targets."""
        config, mesh, task = self._config, self._mesh, self._learner.task
        plan = LoaderPlan(
            config.seed,
            lambda _: config.train.batch_size,
            mesh.data.rank,
            mesh.data.size,
            epochs=1,
            digest=task.digest_row,
            order=self._order,
            most_rows=config.eval.max_batches and config.eval.max_batches * config.train.batch_size,
        )
        if (
            data.held_out
        ):  # Cut otherwise, a file would give other pieces than those that training leaves out.
            data = data.model_copy(update={"first_seq_len": self._first_seq_len})
        with mesh.world.together():
            loader = task.open_data_loader(data, plan)
        with closing(loader):
            for _ in islice(count(), config.eval.max_batches):
                _, batch, totals = self._intake.take(loader, step, stop_request)
                if batch.weight:
                    yield batch, totals.targets
                if totals.last:
                    break
