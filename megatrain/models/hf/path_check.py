"""The start-up check that picks the fastest forward pass which agrees with the model's own."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.errors import UserError
from megatrain.kernels.packing import Group
from megatrain.models.hf.architecture import text_backbone
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.models.language_model import ForwardPath, Isolation, LanguageModel
from megatrain.models.spec import set_storage

logger = logging.getLogger(__name__)

_TOLERANCE = 2e-3
# Limits that a few tokens would never reach are lowered until they do.
_TIGHTENED = {
    "sliding_window": 4,
    "attention_chunk_size": 4,
    "floor_scale": 4,
    "index_topk": 4,
    "attn_logit_softcapping": 1.0,
    "final_logit_softcapping": 2.0,
}
_SLOWER = {
    "masked": "its own attention with a mask between documents",
    "padded": "its own attention on a padded batch of documents",
}


def choose_path(
    config: PreTrainedConfig,
    build: Callable[[PreTrainedConfig], PreTrainedModel],
    device: torch.device,
    fast: bool = True,
) -> ForwardPath:
    """Compare each path with the model's forward pass on one document at a time, in fp32."""
    config = copy.deepcopy(config)
    for key, value in _TIGHTENED.items():
        if getattr(config.get_text_config(), key, None):
            setattr(config.get_text_config(), key, value)
    model = _with_cheap_weights(build(config), device)
    with torch.no_grad(), _exact_matmuls():
        probe = _PathProbe(model, device)
        fastest: Isolation = "hybrid" if recurrent_layers(text_backbone(model)) else "packed"
        candidates: list[Isolation] = [fastest, "masked"] if fast else ["masked"]
        if fast and probe.agrees(ForwardPath(fastest)):
            return ForwardPath(fastest)
        agreeing = (kind for kind in candidates if probe.agrees(ForwardPath(kind, False)))
        isolation: Isolation = next(agreeing, "padded")
        if isolation != "packed":
            probe.require_causal()
        path = ForwardPath(isolation, fused_head=fast and probe.agrees(ForwardPath(isolation, True)))
    if fast:
        slower = [
            _SLOWER.get(isolation),
            None if path.fused_head else "its own output layer, with full logits",
        ]
        logger.warning(
            "The fast path differs from %s's forward pass, so this run falls back to %s.",
            type(model).__name__,
            " and ".join(filter(None, slower)),
        )
    return path


@contextmanager
def _exact_matmuls() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _with_cheap_weights(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """All matrices view one pool of random numbers, so the model takes the memory of its largest one."""
    noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0)).to(device)
    width = model.get_input_embeddings().weight.shape[-1]
    largest = max(parameter.numel() for parameter in model.parameters())
    pool = (noise / math.sqrt(width)).repeat(largest // len(noise) + 2)
    for index, parameter in enumerate(model.parameters()):
        values = pool[index * 1024 % 98_304 :][: parameter.numel()].view(parameter.shape)
        set_storage(parameter, values if parameter.ndim > 1 else 1 + values)
    return model.to(device).eval()


class _PathProbe:
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._device = model, device
        self._config = model.config.get_text_config()
        ids = np.random.default_rng(0).integers(self._config.vocab_size, size=21)
        self._groups = [Group(ids[:3], [ids[3:8], ids[8:12]]), Group(ids[12:13], [ids[13:]])]
        LanguageModel(model, ForwardPath("padded"))  # Selects the attention that the model itself needs.
        self._own_attention = self._config._attn_implementation
        self._scalar_head = model.get_output_embeddings() is None
        self._expected = torch.cat(
            [self._alone(group.prompt, answer) for group in self._groups for answer in group.answers]
        )

    def _alone(self, prompt: np.ndarray, answer: np.ndarray) -> Tensor:
        ids = torch.tensor(np.r_[prompt, answer], device=self._device)
        sources = slice(len(prompt) - 1, -1)
        if self._scalar_head:
            hidden = self._model.base_model(input_ids=ids[None], use_cache=False).last_hidden_state
            return self._model.score(hidden)[0, sources, 0]
        logits = self._model(input_ids=ids[None], use_cache=False).logits[0, sources]
        return logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]

    def require_causal(self) -> None:
        """A model that reads ahead would see its targets, and the padding that other rows bring about."""
        self._config._attn_implementation = self._own_attention
        prompt, (answer,) = self._groups[-1].prompt, self._groups[-1].answers
        one, other = (
            self._alone(prompt, np.r_[answer[:3], rest])[:3] for rest in (answer, answer[::-1] // 2)
        )
        if (one - other).abs().max() > _TOLERANCE:
            keys = [key for key in ("is_decoder", "causal") if vars(self._config).get(key) is False]
            advice = f"; set model.overrides.{keys[0]} to true" if keys else ""
            raise UserError(
                f"model.path: this {type(self._model).__name__} is not causal: its output at a token depends "
                f"on the tokens after it, so it would read what it is to predict{advice}"
            )

    def agrees(self, path: ForwardPath) -> bool:
        self._config._attn_implementation = self._own_attention
        try:
            model = LanguageModel(self._model, path)
            packed = model.pack_groups(self._groups, self._device)
            actual = (
                model.values(packed, packed.sources_N)
                if self._scalar_head
                else model.score(packed).log_probs_N
            )
            return bool((actual - self._expected).abs().max() < _TOLERANCE)
        except Exception as error:  # An architecture that can't take the path at all differs too.
            logger.debug("%s fails: %r", path, error)
            return False
