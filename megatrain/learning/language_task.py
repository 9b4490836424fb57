"""`LanguageTask`: what every stage that trains a Hugging Face language model shares."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from megatrain.building.build import build, language_spec, meta_model
from megatrain.building.carrying import carry, describe
from megatrain.building.checks import (
    require_experts,
    require_fitting_settings,
    require_quantizable,
    require_weights,
)
from megatrain.building.images import with_image_path, with_image_processor
from megatrain.building.locations import START
from megatrain.building.mtp import with_planned_layers, with_prediction_layers
from megatrain.building.origins import Origins
from megatrain.building.settling import settled
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.config.stages import NO_Z_LOSS, STAGES, Stage
from megatrain.data.batch import BadRecord, Encoded, Record, TokenRow
from megatrain.data.chat.records import VERDICT_FIELDS
from megatrain.data.collate import digest
from megatrain.data.events import without_unused_fields
from megatrain.data.images.marks import with_marks
from megatrain.data.loaders import first_record
from megatrain.data.records.identity import conversation_content
from megatrain.data.stream.dealt import Prepare
from megatrain.data.tokenizer.loading import tokenizer_fingerprint
from megatrain.data.tokenizer.token_bytes import TokenBytes
from megatrain.distributed.seeds import seed_generators
from megatrain.engines.engine import Engine
from megatrain.errors import UserError, listed
from megatrain.inference.cache_choice import Load, choose_cache
from megatrain.inference.interface import Completion, Request, Sampler, SamplingRules
from megatrain.inference.samplers import GatheredSampler, LockstepSampler
from megatrain.kernels.divergence import Prediction
from megatrain.kernels.packing import Packed, pack_rows
from megatrain.learning.hooks import PromptAnswers
from megatrain.learning.learner import Learner, weight_of
from megatrain.learning.mtp import MtpTargets
from megatrain.learning.runtime import Runtime
from megatrain.learning.step import GlobalBatch, RowSize
from megatrain.learning.task import Identity, Task, count_of
from megatrain.models.hf.architecture import untied_tables
from megatrain.models.hf.flops import FlopCounter
from megatrain.models.hf.images import tower_parameters
from megatrain.models.hf.path_check import unreached_parameters
from megatrain.models.hf.tower_flops import TowerFlops
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.lora import adapters_off, is_adapter
from megatrain.models.quantization import pack_weights
from megatrain.models.spec import ModelSpec, evaluating
from megatrain.monitor.progress import Progress
from megatrain.optim.parameter_groups import require_matches
from megatrain.parallel.stages import results_on_last_stage

logger = logging.getLogger(__name__)

T = TypeVar("T")

SHORT_ROW = TokenRow(np.zeros(3, np.int64), np.arange(3), np.arange(3) > 0)


@dataclass(frozen=True)
class StepPlan:
    """The most that a rank runs in one update, for the planner."""

    noun: str
    rows: int
    prompt: int
    answers: tuple[int, ...]
    """The lengths of one row's answers, all of whose tokens are targets."""
    output: Literal["next_token", "scores", "values", "divergence"] = "scores"
    per_prompt: int = 1
    """Rows that share a prompt."""
    rows_are_full: bool = False
    samples: bool = False
    """A step begins with the sampler that `rl` describes."""
    updates: int = 1
    """A step's rows are divided among so many updates."""
    epochs: int = 1
    scores_first: bool = False
    """Each trained model also runs once without gradients."""
    also_trained: Sequence["LanguageTask"] = ()
    reward_models: Sequence[str] = ()


@dataclass(frozen=True)
class FrozenModel:
    """A model that only infers. Its methods are collective, and are called in `collate`, not in `loss`."""

    model: LanguageModel
    engine: Engine
    is_policy: bool = False
    """It is the trained model, run with its adapters and its dropout off."""

    @classmethod
    def of(cls, learner: Learner) -> Self:
        """A trained model as it is just now."""
        return cls(learner.model, learner.engine)

    def log_probs(self, batch: Packed, temperature: float = 1.0) -> Tensor:
        return self._infer(lambda: self.model.log_probs(batch, temperature))

    def values(self, batch: Packed) -> Tensor:
        """A scalar head's output before each target."""
        return self._infer(lambda: self.model.values(batch, batch.sources_N))

    def logits(self, batch: Packed) -> Tensor:
        return self._infer(lambda: self.model.logits(batch))

    def predict(self, batch: Packed) -> Prediction:
        """The input of `divergence_loss`. It holds a copy of the output layer, and no logits."""
        return self._infer(lambda: self.model.predict(batch).copied())

    def _infer(self, compute: Callable[[], T]) -> T:
        if not self.is_policy:
            return self.engine.infer(compute)
        with adapters_off(self.engine.module), evaluating(self.engine.module):
            return self.engine.infer(compute)


class LanguageTask(Task):
    """A loss on the model that `model.path` names. Only `loss` has to be written."""

    chat = True
    """Rows go through the chat template."""
    dropout = True
    """Dropout is as the model's config has it. Otherwise there is none."""
    scalar_head = False
    takes_images = False
    """Records may have images, if the model takes them. They reach `loss` in its batch."""
    uses_reference = False
    """`self.reference` is then the frozen starting model."""
    shares_prompts = False
    """`collate` packs several answers to one prompt, so attention's kernels are timed on such batches."""
    reports_bits_per_byte = False
    default_settings: Mapping[str, Any] = {}
    """The task's defaults by dotted key, on top of SFT's."""
    refused_settings: Mapping[str, str] = NO_Z_LOSS
    """Keys that the loss doesn't read, each with the reason."""

    config: Config
    runtime: Setup
    forward: LanguageModel
    reference: FrozenModel
    frozen: dict[str, FrozenModel]
    _prompt_answers: PromptAnswers | None = None

    def frozen_models(self) -> Mapping[str, str]:
        """Other models with the same tokenizer, as a teacher is: a path for each name in `self.frozen`."""
        return {}

    @property
    def trains_mtp(self) -> bool:
        """Whether `loss` has multi-token prediction's term. If not, such layers are carried along."""
        return False

    def encode(self, record: Record) -> Any:
        return self.encode_conversation(record)

    def encode_conversation(self, record: Record, **extras: Any) -> Encoded[TokenRow]:
        """The record as SFT encodes it. Its `row` has the `extras`, and is None if no target is left."""
        if not extras:
            return self.encoder.conversation(record)
        # Such a task reads fields of its own, and a false `label` may be what it trains on.
        encoded = self.encoder.conversation({key: record[key] for key in record if key not in VERDICT_FIELDS})
        row = encoded.row and replace(encoded.row, extras=extras)
        return Encoded(row, without_unused_fields(encoded.counts))

    def token_rows(self, row: Any) -> list[TokenRow]:
        """The whole sequences that a row stands for."""
        return [row]

    def weight(self, row: Any) -> int:
        """Its number of targets, unless a subclass says otherwise."""
        return sum(int(np.count_nonzero(part.loss_mask)) for part in self.token_rows(row))

    def collate(self, rows: list[Any]) -> Any:
        """The rows' sequences, laid end to end."""
        parts = [part for row in rows for part in self.token_rows(row)]
        images = [image for part in parts for image in part.images]
        return replace(pack_rows(parts, self.runtime.mesh.device), rows=rows, images=images)

    def with_reference(self, batch: Packed) -> tuple[Packed, Tensor]:
        """A micro-batch for `loss`, with the reference's log-probabilities, which nothing else may read."""
        # A pipeline's earlier stages compute no loss, so they take zeros and needn't wait for the last.
        with results_on_last_stage(getattr(self.reference.model, "stages", None)):
            return batch, self.reference.log_probs(batch)

    def model(self) -> Any:
        """The `transformers` model on the meta device, with its adapters."""
        return meta_model(self.start, self.scalar_head, self.dropout)

    def plan_step(self, rows: int) -> StepPlan:
        """`rows` is a rank's share of the global batch."""
        return StepPlan("conversation", rows, 1, (max(1, self.config.data.seq_len - 1),))

    def describe_stage(self) -> Stage:
        defaults = {key: value for key, value in STAGES["sft"].defaults.items() if key != "guard.spikes"}
        defaults |= self.default_settings
        return Stage(type(self).__name__.lower(), defaults, dict(self.refused_settings))

    def configure_run(self, config: Config) -> None:
        self.config, self.start = config, StartingModel.of(config, self.chat)
        self.tokenizer = self.start.tokenizer
        self._frozen_starts = self.frozen_starts()
        if self.takes_images:
            self._configure_images()
        elif config.images != Config().images:
            name = self.describe_stage().name
            raise UserError(f"the images keys would do nothing in {name}; sft and dpo take images")
        if config.mtp.weight and config.mtp != Config().mtp and not self.trains_mtp:
            name = self.describe_stage().name
            raise UserError(f"the mtp keys would do nothing in {name}; pretrain's and sft's loss take them")
        if self.chat:
            self.encoder = self.start.encoder()

    def _configure_images(self) -> None:
        config, self.start = self.config, with_image_processor(self.start)
        splits = [axis for axis in ("context", "tensor", "pipeline") if getattr(config.parallel, axis) > 1]
        if splits and self.start.images:
            refusal = f"parallel.{splits[0]} can't split rows that have them; data parallelism can"
            self.start = replace(self.start, image_refusal=refusal)
            with suppress(BadRecord):
                if config.images != Config().images or with_marks(first_record(config.data))[1]:
                    raise UserError(f"this run has images, but {refusal}")

    def identify_record(self, record: Record) -> Any:
        """An `encode` of the user's may read any field."""
        return conversation_content(record) if type(self).encode is LanguageTask.encode else record

    def record_preparer(self) -> Prepare | None:
        return self._with_images if self.takes_images and self.start.sees_images else None

    def _with_images(self, record: Record, folder: str) -> Record:
        start = self.start
        if start.images and not start.image_refusal:
            return start.images.prepare(record, folder)
        if with_marks(record)[1]:
            # Where the run could have taken them, leaving such rows out would be no cure.
            raise (UserError if start.images else BadRecord)(
                f"a record has images, but {start.image_refusal}"
            )
        return record

    def for_planning(self, config: Config, start: StartingModel) -> Self:
        """A copy that can give its `model` and `plan_step`, with no data, tokenizer or rewards."""
        task = copy.copy(self)
        is_open = self.trains_mtp and start.mtp is None
        task.config, task.start = config, with_planned_layers(start) if is_open else start
        return task

    def frozen_starts(self) -> dict[str, StartingModel]:
        return {name: self.start.beside(path, name) for name, path in self.frozen_models().items()}

    @property
    def policy_is_reference(self) -> bool:
        """Whether only adapters train, so that the model without them is its own reference."""
        if not (self.uses_reference and self.config.lora.rank) or self.start.has_new_tokens:
            return False
        changed = self.model().named_parameters() if type(self).model is not LanguageTask.model else ()
        return all(is_adapter(name) for name, each in changed if each.requires_grad)

    @property
    def longest_sequence(self) -> int:
        return self.config.data.seq_len

    def measure_row(self, row: Any) -> RowSize:
        tokens = sum(len(part.input_ids) for part in self.token_rows(row))
        return RowSize(weight_of(self, row), tokens, LanguageTask.weight(self, row))

    def digest_row(self, row: Any) -> bytes:
        parts = self.token_rows(row)
        return b"".join(
            part.input_ids.tobytes() + (digest(part.extras) if part.extras else b"") for part in parts
        ) + b"".join(image.digest for part in parts for image in part.images)

    def count_row_flops(self, rows: Sequence[Any]) -> float | None:
        parts = [part for row in rows for part in self.token_rows(row)]
        positions = np.concatenate([np.zeros(0), *(part.position_ids for part in parts)])
        lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions))
        targets = sum(int(np.count_nonzero(part.loss_mask)) for part in parts)
        return self.flops.count(lengths, targets) + self._count_image_flops(parts)

    def _count_image_flops(self, rows: Sequence[Any]) -> float:
        images = (image for row in rows for image in row.images)
        return self._tower_flops.count(images) if self._tower_flops else 0

    def count_target_bytes(self, rows: Sequence[Any]) -> int:
        if not (rows and self.reports_bits_per_byte):
            return 0
        return self._token_bytes.total(np.concatenate([row.input_ids[row.loss_mask] for row in rows]))

    def check_start(self, resumed: Checkpoint | None) -> None:
        """It refuses models and settings that can't train, before any weights load."""
        # An imported checkpoint brings the trained weights, but not a reference's.
        if resumed is None or (self.uses_reference and "config" not in resumed.state):
            require_weights(self.start, self.describe_stage())
        if resumed is None:
            require_fitting_settings(self.start, self.scalar_head)
        if resumed is None and (patterns := self.config.optim.lr_scales):
            # The frozen ones count too, as the weights may yet show that the embeddings must train.
            own = self.for_planning(self.config, self.start)
            models = [task.model() for task in (own, *self.plan_step(1).also_trained)]
            names = [name for model in models for name, _ in model.named_parameters()]
            require_matches("optim.lr_scales", patterns, dict.fromkeys(names), "trained parameter")
        if self.config.model.quantize:
            require_quantizable(self.start, self.scalar_head)
        self.check_frozen_models()

    def check_frozen_models(self) -> None:
        for start in self._frozen_starts.values():
            require_weights(start)
        if self.config.parallel.expert > 1:
            require_experts([self.start, *self._frozen_starts.values()])

    def identify_run(self, setup: Setup) -> Identity:
        config, start, world = self.config, self.start, setup.mesh.world
        start.source.fetch_together(world, bool(not setup.resumed or config.lora.rank or self.uses_reference))
        for each in self._frozen_starts.values():
            each.source.fetch_together(world)
        with world.together():
            self.check_start(setup.resumed)
        origins = self._origins = Origins(setup.folder, setup.resumed, world)
        origins.enter(START, start.source)
        with world.together():
            start = with_prediction_layers(start, setup.resumed) if self.trains_mtp else start
            start = settled(start, setup.resumed, self.longest_sequence, self.scalar_head)
        architecture, files = describe(start, self.scalar_head)
        model: dict[str, Any] = {"stage": self.describe_stage().name, "architecture": architecture}
        if config.images.tower != "frozen":
            model["tower"] = config.images.tower
        if start.mtp and start.mtp.layers:
            model["mtp"] = start.mtp._asdict()
        base = None
        if config.lora.rank or self.uses_reference:
            start = replace(start, source=origins.keep(START, start.source, "base"))
            with world.together():
                base = start.source.record()
            model["frozen weights"] = (
                base["fingerprint"] if start.source.has_weights else f"seed {config.seed}"
            )
        if config.lora.rank:
            if not start.source.has_weights:
                raise UserError(
                    "lora.rank: adapters need trained weights to adapt, and model.path gives none"
                )
            # Only what is on, as checkpoints from before these keys don't have them.
            stated = config.lora.model_dump(mode="json", exclude={"dropout"})
            model["lora"] = {key: value for key, value in stated.items() if value is not False}
        if config.model.quantize and base:
            model["quantize"] = base["quantize"] = config.model.quantize
        for name, each in self._frozen_starts.items():
            model[name] = origins.enter(name, each.source).fingerprint
            self._frozen_starts[name] = replace(each, source=origins.keep(name, each.source, "teacher"))
        with world.together():
            self.start = with_image_path(start, setup.mesh.device)
        data = {
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            **(start.chat.fingerprint if start.chat else {}),
            **({"images.processor": config.images.processor} if config.images.processor else {}),
        }
        source_files, tensors = carry(self.start, self.model, setup)
        base, reference = (base, None) if config.lora.rank else (None, base)
        return Identity(model, data, source_files | files, base, reference, origins.state(), tensors=tensors)

    def build_model_spec(self, setup: Setup) -> ModelSpec:
        seed_generators(self.config.seed, "model")  # For the parameters that a subclass adds.
        changed = type(self).model is not LanguageTask.model
        spec = language_spec(self.model(), self.start, setup.mesh.device, changed, setup.has_values)
        tables = self.tables_apart(spec.module, spec.forward.path) if spec.blocks else []
        spec = replace(spec, shares_prompts=self.shares_prompts, tables=tables)
        # A loss of the user's own may read what the forward pass doesn't.
        if setup.folder and self.describe_stage() in STAGES.values():
            self._warn_of_unreached(spec, setup)
        self.runtime, self.flops = setup, FlopCounter.of(spec.module)
        self._tower_flops = TowerFlops.of(spec.module) if self.start.images else None
        self._token_bytes = TokenBytes(self.start.tokenizer)
        return spec

    def tables_apart(self, model: Any, path: ForwardPath) -> list[nn.Module]:
        """Those that needn't be whole all the time. A user's subclass may read any weight at any moment."""
        is_a_stage = "describe_stage" in vars(type(self)) and self.describe_stage() in STAGES.values()
        return untied_tables(model) if is_a_stage and path.is_fast and not self.start.images else []

    def _warn_of_unreached(self, spec: ModelSpec, setup: Setup) -> None:
        unreached = unreached_parameters(spec.forward, setup.mesh.device)
        towers = tower_parameters(spec.module) if self.config.images.tower != "frozen" else ()
        if unreached := [name for name in unreached if spec.module.get_parameter(name) not in towers]:
            logger.warning(
                "No gradient reaches %s: the model's forward pass on text doesn't use them.",
                listed(unreached),
            )

    def build_learners(self, runtime: Runtime) -> dict[str, Learner]:
        learner = runtime.learner(self, stage=self.describe_stage())
        self.forward = learner.model
        if learner.model.mtp_scales:
            learner.observers = (*learner.observers, MtpTargets(learner, self.token_rows))
        if prompts := self.config.log.prompts:
            # Decoding on the shards is slow but needs no memory for a whole model. A split one can't.
            sampler = self.sampler_of(learner, len(prompts), gathered=runtime.mesh.splits_model)
            self._prompt_answers = PromptAnswers(self.start, learner, runtime, sampler)
        if self.policy_is_reference:
            self.reference = FrozenModel(learner.model, learner.engine, is_policy=True)
        elif self.uses_reference:
            self.reference = self._frozen(self.start, runtime)
        self.frozen = {name: self._frozen(start, runtime) for name, start in self._frozen_starts.items()}
        return {"": learner}

    def score_global_batch(self, learner: Learner, batch: GlobalBatch) -> dict[str, float]:
        sums = super().score_global_batch(learner, batch)
        if learner.model.mtp_scales:
            sums[count_of("mtp_loss")] = float(np.mean(MtpTargets(learner, self.token_rows).count(batch)))
        return sums

    def release_models(self) -> None:
        """It lets go of what `build_learners` made, which is about to be made again."""
        has_own_reference = hasattr(self, "reference") and not self.reference.is_policy
        for frozen in (*self.frozen.values(), *([self.reference] if has_own_reference else [])):
            frozen.engine.close()
        for name in ("forward", "reference", "frozen", "_prompt_answers"):
            vars(self).pop(name, None)

    def follow_logged_step(self, before: Progress, after: Progress) -> None:
        if self._prompt_answers:
            self._prompt_answers.after_step(before, after)

    def build_sampler(self, learner: Learner) -> Sampler:
        """The sampler that `rl.sampler` names."""
        rl = self.config.rl
        return self.sampler_of(learner, rl.max_sequences, gathered=rl.sampler != "sharded")

    def sampler_of(self, learner: Learner, max_sequences: int, gathered: bool) -> Sampler:
        runtime, rl = self.runtime, self.config.rl
        samples = min(rl.group_size, max_sequences)
        load = Load(max_sequences // samples, samples, self.config.data.seq_len // 2, rl.max_new_tokens // 2)
        cache = choose_cache(learner.model, runtime.kernels, runtime.precision.working, load)
        if not gathered:
            return LockstepSampler(learner.model, learner.engine, runtime.mesh, max_sequences, cache)
        twin = LanguageModel(self.model(), learner.model.path)
        pack_weights(twin.model, self.start.quantized_names(twin.model), runtime.precision.working)
        return GatheredSampler(twin, learner.engine, runtime.mesh, max_sequences, cache)

    def sample_replies(
        self, sampler: Sampler, requests: Sequence[Request], rules: SamplingRules
    ) -> list[list[Completion]]:
        """Collective. Ranks that read the same rows share the work, and each gets all the replies."""
        replica = self.runtime.mesh.replica
        own = sampler.sample(requests[replica.share_of(len(requests))], rules)
        return [replies for part in replica.gather_objects(own) for replies in part]

    def _frozen(self, start: StartingModel, setup: Setup) -> FrozenModel:
        model = meta_model(start, dropout=False, adapters=False)
        spec = language_spec(model, start, setup.mesh.device, has_values=setup.has_values)
        built = build(replace(spec, shares_prompts=self.shares_prompts), setup)
        return FrozenModel(built.spec.forward, built.engine)
