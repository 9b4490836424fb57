"""Estimates for a run, and the settings under which it fits."""

import bisect
import copy
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from megatrain.config.resolve import check_splits
from megatrain.config.schema import Config, ParallelConfig
from megatrain.engines.precision import Precision
from megatrain.errors import UserError
from megatrain.learning.language_task import LanguageTask, StepPlan
from megatrain.learning.learner import MicroBatchLimits, is_automatic
from megatrain.planning.hardware import Hardware
from megatrain.planning.layouts import every_layout, footprint, layout_name, layouts_for_splits
from megatrain.planning.memory import Holding, Memory, step_memory
from megatrain.planning.models import planned_models
from megatrain.planning.rollout import SamplingCost, ServerShare
from megatrain.planning.rows import Rows, automatic_limits, rows_per_rank
from megatrain.planning.search import Candidate, Estimate, best_of, merit
from megatrain.planning.splits import UNSPLIT, SplitModel, every_split, imagined_mesh, passes_held
from megatrain.planning.timing import StepClock
from megatrain.planning.trace import Changes, Phase

_CHECKPOINTING = ("none", "selective", "full", "full_with_collectives")
# The times are too rough to change a user's settings, or to split a model, for less.
_WORTH_CHANGING = 1.1
_MOST_RANKS_SUGGESTED = 2**14


class Workload(NamedTuple):
    """What the busiest data rank runs in a step."""

    step: StepPlan
    rows: Rows
    rollout: SamplingCost | None


class Planner:
    def __init__(self, task: LanguageTask, config: Config, hardware: Hardware, precision: Precision) -> None:
        self.task, self.config, self.hardware, self.precision = task, config, hardware, precision
        self._width = precision.working.itemsize
        imagined_mesh(hardware.ranks, **config.parallel.degrees)
        rows = rows_per_rank(config, self.data_ranks(config))
        self.models = models = planned_models(task, config, rows, self._width)
        self._splits = [
            SplitModel(each, config, precision.working, hardware.device, models.step.prompt > 1)
            for each in (*models.learners, *models.frozen)
        ]
        self._scorer = self._splits[len(models.learners) if models.policy.teacher else 0]
        counts = [count for each in self._splits for count in each.whole.experts]
        self._most_expert_ranks = math.gcd(*counts) or 1
        self._workloads = cache(self._make_workload)
        self._changes, self._inference = cache(self._trace_training), cache(self._trace_inference)
        self._per_token = cache(self._activations_per_token)
        self._holdings: dict[object, list[Holding]] = {}
        _, self.rows, self.rollout = self.workload(config)
        if config.parallel.expert > 1 and not counts:
            raise UserError(
                f"parallel.expert: {type(models.policy.model).__name__} has no experts to share out"
            )
        if config.parallel.axes:
            self._splits[0].tracer(config.parallel)  # Degrees that the model doesn't take are refused here.

    @property
    def is_traced(self) -> bool:
        learners = self._splits[: len(self.models.learners)]
        return not any(each.tracer(self.config.parallel).has_failed for each in learners)

    def data_ranks(self, config: Config) -> int:
        return self.hardware.ranks // config.parallel.ranks_per_row

    def workload(self, config: Config) -> Workload:
        return self._workloads(self.data_ranks(config), config.rl.max_sequences)

    def configured(self) -> Estimate:
        """The run as it is set, with the splits and the micro-batch that it would use."""
        if self.config.parallel.auto:
            return self.pick_splits()
        return self._as_set(self.config)

    def pick_splits(self, refused: Collection[tuple[str, ...]] = ()) -> Estimate:
        """The pick of `parallel: auto`, which changes nothing else. `refused` has sets of axes to skip."""
        unsplit = self._as_set(_with_splits(self.config, UNSPLIT))
        configs = [
            _with_splits(self.config, each) for each in self._splits_taken() if each.axes not in refused
        ]
        best = self._best_of(filter(self._uses_every_rank, configs), as_set=True)
        if not (best and best.fits) and not unsplit.fits:
            best = self._best_of(configs, as_set=True)
        return _first_close([unsplit], best and self._as_set(best.config))

    def largest(self, config: Config) -> Estimate:
        """The run at the largest micro-batch that fits and slows no pipeline down, or else at one row."""
        sizes = self._sizes(config)
        sizes = sizes[: sizes.index(min(sizes, key=lambda rows: self._step_s(config, rows))) + 1]
        if (largest := self.estimate(config, sizes[-1])).fits:
            return largest
        if not (smallest := self.estimate(config, sizes[0])).fits:
            return smallest
        too_large = bisect.bisect(sizes, False, lo=1, key=lambda rows: not self.estimate(config, rows).fits)
        return self.estimate(config, sizes[too_large - 1])

    def alternatives(self) -> list[Estimate]:
        """Each way to shard at its best, and then each combination of splits at its best.

        The expert split takes no ranks of its own, so each combination has the best degree of it.
        """
        by_kind: dict[object, list[Estimate]] = {}
        for config in every_layout(_with_splits(self.config, UNSPLIT), self.hardware):
            with suppress(UserError):  # This layout can't run in this precision.
                kind = config.ds_config, config.fsdp.sharding, config.fsdp.cpu_offload
                by_kind[kind] = [*by_kind.get(kind, []), self._best_checkpointing(config)]
        by_axes: dict[tuple[str, ...], list[Config]] = {}
        for config in self._split_layouts():
            axes = tuple(axis for axis in config.parallel.axes if axis != "expert")
            by_axes.setdefault(axes, []).append(config)
        split = (self._best_of(by_axes[axes]) for axes in sorted(by_axes, key=lambda axes: (len(axes), axes)))
        return [*(min(estimates, key=merit) for estimates in by_kind.values()), *filter(None, split)]

    def recommend(self, configured: Estimate, alternatives: list[Estimate]) -> Estimate:
        """The fastest that fits and gives every rank a row. Failing that, one that fits, or the smallest.

        The run's own settings win if they come close, and after them the layout with the fewest splits.
        """
        own_layout = self._best_checkpointing(configured.config)
        simplest = sorted(alternatives, key=lambda each: (len(each.config.parallel.axes), merit(each)))
        preferred = [configured, own_layout, *simplest]
        best = _first_close(preferred)
        return best if best.fits else self._with_fewer_sequences(preferred[1:]) or best

    def server_share(self, estimate: Estimate) -> ServerShare | None:
        if not (self.models.step.samples and self.config.rl.server):
            return None
        return ServerShare.of(self.config, self.models.policy, self.hardware, self._width, estimate.step_s)

    def _with_fewer_sequences(self, estimates: list[Estimate]) -> Estimate | None:
        """The largest batch for the sampler, by halving, with which one of these layouts fits."""
        group = self.models.step.per_prompt
        groups = min(self.config.rl.max_sequences // group, self.config.train.batch_size)
        while self.rollout and (groups := groups // 2):
            fewer = [self.largest(_with_sequences(each.config, groups * group)) for each in estimates]
            if (best := _first_close(fewer)).fits:
                return best
        return None

    def ranks_that_fit(self) -> int | None:
        """The first doubling of the ranks on which some layout fits and uses them all."""
        larger = copy.copy(self)
        while (ranks := 2 * larger.hardware.ranks) <= _MOST_RANKS_SUGGESTED:
            host = max(larger.hardware.ranks_per_host, ranks if ranks <= 8 else 1)
            larger.hardware, larger._holdings = replace(self.hardware, ranks=ranks, ranks_per_host=host), {}
            unsplit = every_layout(_with_splits(self.config, UNSPLIT), larger.hardware)
            configs = [
                *filter(larger._uses_every_rank, larger._recomputing(unsplit)),
                *larger._split_layouts(),
            ]
            if not configs:
                return None
            if (best := larger._best_of(configs, only_fitting=True)) and best.fits:
                return ranks
        return None

    def estimate(self, config: Config, rows: int) -> Estimate:
        """`config` may differ from the planner's in splits, sharding and checkpointing."""
        ranks = [self._memory(config, rows, rank) for rank in range(config.parallel.pipeline)]
        host, saved = max(each.host for each in ranks), max(each.saved for each in ranks)
        memory = replace(max(ranks, key=lambda each: each.peak), host=host, saved=saved)
        idle = max(0, self.data_ranks(config) - config.train.batch_size) * config.parallel.ranks_per_row
        name, fits = layout_name(config, self.hardware), memory.peak <= self.hardware.usable_memory
        return Estimate(config, name, rows, memory, self._step_s(config, rows), fits, idle)

    def _as_set(self, config: Config) -> Estimate:
        sizes = self._sizes(config, as_set=True)
        return self.largest(config) if len(sizes) > 1 else self.estimate(config, sizes[0])

    def _sizes(self, config: Config, as_set: bool = False) -> list[int]:
        """The micro-batches to choose from; `as_set`, only where the run itself would choose."""
        rows, limits = self.workload(config).rows, automatic_limits(config, self.hardware.device)
        if as_set and not (is_automatic(config.train) and self.hardware.device == "cuda"):
            return [rows.allowed_by(MicroBatchLimits.of(config, int(limits.tokens)))]
        return rows.sizes_worth_trying(limits)

    def _best_checkpointing(self, config: Config) -> Estimate:
        estimates = []
        for each in self._recomputing([config]):
            estimates.append(self.largest(each))
            if estimates[-1].fits and estimates[-1].rows == self._sizes(each)[-1]:
                break
        return min(estimates, key=merit)

    def _recomputing(self, configs: Iterable[Config]) -> Iterator[Config]:
        modes = _CHECKPOINTING if self.models.policy.blocks else ("none",)
        models = [self.config.model.model_copy(update={"activation_checkpointing": mode}) for mode in modes]
        for config in configs:
            has_collectives = config.parallel.context * config.parallel.tensor > 1
            for model in models if has_collectives else models[:3]:
                yield config.model_copy(update={"model": model})

    def _splits_taken(self) -> Iterator[ParallelConfig]:
        for parallel in every_split(self.hardware, self._most_expert_ranks):
            if parallel.axes and all(each.takes(parallel) for each in self._splits):
                yield parallel

    def _split_layouts(self) -> Iterator[Config]:
        for parallel in self._splits_taken():
            if self._uses_every_rank(config := _with_splits(self.config, parallel)):
                yield from self._recomputing(layouts_for_splits(config, self.hardware))

    def _uses_every_rank(self, config: Config) -> bool:
        return self.data_ranks(config) <= config.train.batch_size

    def _best_of(
        self, configs: Iterable[Config], as_set: bool = False, only_fitting: bool = False
    ) -> Estimate | None:
        candidates, usable = [], self.hardware.usable_memory
        for config in configs:
            with suppress(UserError):  # These settings don't go with this split.
                check_splits(config)
                for rows in _doubling(self._sizes(config, as_set)):
                    candidates.append(Candidate(config, rows, self._rough_peak(config, rows)))
                    if candidates[-1].rough_peak > usable:
                        break
        candidates = [each for each in candidates if each.rough_peak <= usable or not only_fitting]
        return best_of(candidates, usable, self._step_s, self._estimate_if_it_runs)

    def _estimate_if_it_runs(self, config: Config, rows: int) -> Estimate | None:
        """A model whose code runs on fake tensors when it is whole must also run on its pieces."""
        estimate, policy = self.estimate(config, rows), self._splits[0]
        return (
            estimate if policy.tracer().has_failed or not policy.tracer(config.parallel).has_failed else None
        )

    def _memory(self, config: Config, rows: int, rank: int) -> Memory:
        parallel, checkpointing = config.parallel, config.model.activation_checkpointing
        models, (_, own_rows, rollout) = self.models, self.workload(config)
        micro_batches, within = own_rows.micro_batches(rows), _within_a_stage(parallel)
        learners, frozen = self._holdings_of(config, rank)
        for index, (model, held, _) in enumerate(learners):
            split, changes = self._splits[index], self._changes(index, within, rows, checkpointing)
            messages = split.message_bytes(parallel, rows * own_rows.tokens, micro_batches)
            untraced = messages + model.expanded * self._width
            phases = [
                phase._replace(activations=phase.activations + untraced)
                for phase in split.phases(parallel, rank, changes, micro_batches)
            ]
            if models.tower:
                phases = models.tower.added_to(
                    phases, rows * config.data.seq_len * self._width, checkpointing
                )
            learners[index] = Holding(model, held, phases)
        return step_memory(
            learners,
            frozen,
            micro_batches,
            inference=self._inference(within, rows) if frozen or models.policy_is_reference else None,
            sampling=rollout.moment(learners[0].footprint, self.hardware.device) if rollout else None,
            infers_between_micro_batches=parallel.pipeline == 1
            and (rollout is None or models.policy.teacher is not None),
        )

    def _rough_peak(self, config: Config, rows: int) -> float:
        """The fullest rank's state, and its share of one row's activations, with no further trace."""
        parallel, (_, own_rows, rollout) = config.parallel, self.workload(config)
        rank = self._splits[0].fullest_rank(parallel.pipeline, parallel.virtual_stages)
        learners, frozen = self._holdings_of(config, rank)
        (policy, held, _), micro_batches = learners[0], own_rows.micro_batches(rows)
        kept, working = self._per_token(config.model.activation_checkpointing, parallel.expert > 1)
        blocks = len(policy.blocks) / parallel.virtual_stages * passes_held(parallel, rank, micro_batches)
        activations = (blocks * kept + working) * rows * own_rows.tokens / parallel.context / parallel.tensor
        last = len(policy.blocks) - 1
        phases = [Phase("backward", last, activations)]
        if policy.blocks:  # A block of experts has gradients that outweigh any activations.
            phases.append(Phase("reduce", last, policy.blocks[last].trained * self._width))
        training = max(phase.activations + sum(held.in_pass(phase, 0, micro_batches > 1)) for phase in phases)
        sampling = sum(rollout.moment(held, self.hardware.device).values()) if rollout else 0
        resting = sum(each.footprint.weights + each.footprint.optimizer for each in learners + frozen)
        return resting + max(training, sampling)

    def _activations_per_token(self, checkpointing: str, shares_experts: bool) -> tuple[float, float]:
        """What a block keeps for backward, and what its backward pass adds beside the weights' gradients."""
        parallel = ParallelConfig(expert=self._most_expert_ranks if shares_experts else 1)
        changes = self._changes(0, parallel, 1, checkpointing)
        blocks = self._splits[0].part(parallel, 0).blocks
        if not blocks:
            return 0, 0
        tokens, last = self.rows.prompt + sum(self.rows.answers), len(blocks) - 1
        kept = sum(changes["forward", place].net for place in range(len(blocks))) / len(blocks)
        rise = changes["backward", last].rise if ("backward", last) in changes else 0
        return kept / tokens, max(0, rise - blocks[last].trained * self._width) / tokens

    def _step_s(self, config: Config, rows: int) -> float:
        rank = self._splits[0].fullest_rank(config.parallel.pipeline, config.parallel.virtual_stages)
        (learners, frozen), (step, own_rows, rollout) = self._holdings_of(config, rank), self.workload(config)
        scorers = frozen + learners[:1] * self.models.policy_is_reference + learners * step.scores_first
        clock = StepClock(config, self.hardware, self._width, step, own_rows, rows)
        return clock.step_s(learners, scorers, rollout)

    def _holdings_of(self, config: Config, rank: int) -> tuple[list[Holding], list[Holding]]:
        """A pipeline rank's trained models, and its frozen ones."""
        key = config.engine, config.ds_config, config.fsdp, config.parallel, rank
        if key not in self._holdings:
            parts = (each.part(config.parallel, rank) for each in self._splits)
            self._holdings[key] = [
                Holding(part, footprint(part, config, self.precision, self.hardware)) for part in parts
            ]
        count = len(self.models.learners)
        return self._holdings[key][:count], self._holdings[key][count:]

    def _make_workload(self, data_ranks: int, max_sequences: int) -> Workload:
        config, policy = _with_sequences(self.config, max_sequences), self.models.policy
        step = self.models.plan_step(rows_per_rank(config, data_ranks))
        rollout = None
        if step.samples and not config.rl.server:
            tracer = self._splits[0].tracer()
            rollout = SamplingCost.of(config, policy, tracer, data_ranks, self._width, step.per_prompt)
        return Workload(step, Rows.of(step, policy.path.isolation == "packed"), rollout)

    def _trace_training(
        self, learner: int, parallel: ParallelConfig, rows: int, checkpointing: str
    ) -> Changes:
        return self._splits[learner].tracer(parallel).changes(self.rows.groups(rows), checkpointing)

    def _trace_inference(self, parallel: ParallelConfig, rows: int) -> float:
        return self._scorer.tracer(parallel).inference(self.rows.groups(rows))


def _doubling(sizes: list[int]) -> list[int]:
    """The first of each power of two, and the largest. Those in between are hardly faster."""
    firsts = {size.bit_length(): size for size in reversed(sizes)}
    return sorted({*firsts.values(), sizes[-1]})


def _with_splits(config: Config, parallel: ParallelConfig) -> Config:
    return config.model_copy(update={"parallel": parallel})


def _with_sequences(config: Config, count: int) -> Config:
    return config.model_copy(update={"rl": config.rl.model_copy(update={"max_sequences": count})})


def _within_a_stage(parallel: ParallelConfig) -> ParallelConfig:
    return parallel.model_copy(update={"pipeline": 1, "virtual_stages": 1})


def _first_close(preferred: list[Estimate], other: Estimate | None = None) -> Estimate:
    best = min([*preferred, *filter(None, [other])], key=merit)
    close = (each for each in preferred if each.is_usable and each.step_s <= _WORTH_CHANGING * best.step_s)
    return next(close, best)
