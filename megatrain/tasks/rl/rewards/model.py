"""Reward models: anything that `AutoModelForSequenceClassification` loads with one output."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from megatrain.building.build import build
from megatrain.building.source import ModelSource
from megatrain.building.start import named_by
from megatrain.building.weights import StartingWeights
from megatrain.config.chat import ChatConfig
from megatrain.config.schema import Config, ModelConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.encoder import NO_LIMIT, ConversationEncoder
from megatrain.errors import UserError
from megatrain.kernels.packing import to_device
from megatrain.learning.runtime import Runtime
from megatrain.models.hf.architecture import build_model, find_blocks, is_classifier
from megatrain.models.spec import ModelSpec
from megatrain.tasks.rl.rewards.samples import Sample

Inputs = dict[str, list[int]]

_FILLER: Inputs = {"input_ids": [0]}


class RewardModel:
    """A reward model reads text through its own tokenizer and template, so it needn't share the policy's."""

    def __init__(self, path: str, config: Config) -> None:
        """It loads no weights."""
        self._path = path
        self._settings = ModelConfig(**config.model.model_dump(include={"trust_remote_code", "allow_pickle"}))
        with named_by("rl.reward"):
            self.source = ModelSource(path, self._settings)
            self._architecture = self.source.architecture()
            self._tokenizer = self.source.tokenizer()
        if not is_classifier(self._architecture) or self._architecture.num_labels != 1:
            raise UserError(
                f"rl.reward: {path} is not a sequence classifier with one output; "
                "name a reward model, such as one from `megatrain reward`"
            )
        text = self._architecture.get_text_config()
        self._padding_id = text.pad_token_id
        self._limit = min(
            getattr(text, "max_position_embeddings", NO_LIMIT), self._tokenizer.model_max_length
        )
        chat = ChatConfig(**config.chat.model_dump(include={"plain_text", "date", "template_kwargs"}))
        converses = self._tokenizer.eos_token if chat.plain_text else self._tokenizer.chat_template
        self._encoder = ConversationEncoder(self._tokenizer, chat, NO_LIMIT) if converses else None

    def start(self, runtime: Runtime) -> None:
        """Collective. The model is sharded like the policy."""
        self._model, self._mesh, self._limits = self._meta_model(), runtime.mesh, runtime.limits
        with runtime.mesh.world.together():
            if not self.source.has_weights:
                raise UserError(f"rl.reward: {self._path} has no weights; name a trained reward model")
        weights = StartingWeights.of(
            self._model, self.source, self._meta_model, runtime.config, runtime.mesh.device, "rl.reward"
        )
        self._engine = build(
            ModelSpec(self._model, find_blocks(self._model.base_model), weights), runtime
        ).engine

    def score(self, samples: Sequence[Sample]) -> list[float]:
        """Collective. A conversation that the model's template refuses gets NaN."""
        encoded = {index: inputs for index, sample in enumerate(samples) if (inputs := self._encode(sample))}
        order = sorted(encoded, key=lambda index: len(encoded[index]["input_ids"]))
        parts = self._limits.split([len(encoded[index]["input_ids"]) for index in order])
        # Without a padding id, the model can't tell where a shorter row ends.
        batches = (
            [[index] for index in order] if self._padding_id is None else [order[part] for part in parts]
        )
        (most,) = max(self._mesh.world.gather_integers([len(batches)]))
        rewards = np.full(len(samples), math.nan)
        for batch in batches + [[]] * (most - len(batches)):
            scores = self._engine.infer(partial(self._forward, [encoded[i] for i in batch] or [_FILLER]))
            rewards[batch] = scores.tolist()[: len(batch)]
        return np.where(np.isfinite(rewards), rewards, math.nan).tolist()

    def _encode(self, sample: Sample) -> Inputs | None:
        if self._encoder is None:
            pair = self._tokenizer(sample.prompt_text, sample.text, truncation=True, max_length=self._limit)
            return {key: pair[key] for key in ("input_ids", "token_type_ids") if key in pair}
        try:
            ids = self._encoder.sampled(sample.row, sample.answer if sample.tools else sample.text)
        except BadRecord:
            return None
        return {"input_ids": ids[-self._limit :].tolist()}

    def _forward(self, rows: list[Inputs]) -> Tensor:
        longest = max(len(row["input_ids"]) for row in rows)
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]

        def padded(key: str) -> Tensor:
            filling = [self._padding_id if key == "input_ids" else 0]
            table = np.array([row[key] + filling * (longest - len(row[key])) for row in rows])
            return to_device(table, self._mesh.device)

        return self._model(**{key: padded(key) for key in rows[0]}).logits[:, 0]

    def _meta_model(self) -> PreTrainedModel:
        model = build_model(self._architecture, True, self._settings.trust_remote_code)
        model.config.get_text_config().use_cache = False
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # PyTorch's kernel would leave the cap out.
        return model
