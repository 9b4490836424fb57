"""The start-up check that picks the fastest forward pass which agrees with the model's own."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.errors import UserError
from megatrain.kernels.packing import Group, Image
from megatrain.models.hf.architecture import text_backbone
from megatrain.models.hf.cheap_weights import cheap_weights, running_on
from megatrain.models.hf.images import image_inputs
from megatrain.models.hf.mtp import depth_of
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.models.language_model import ForwardPath, Isolation, LanguageModel

logger = logging.getLogger(__name__)

TOLERANCE = 2e-3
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
    config = _tightened(config)
    if config.model_type == "gpt_neo":  # Its masks are tables that end there, also for several documents.
        config.max_position_embeddings = 16
    model = build(config)
    with torch.no_grad(), running_on(model, cheap_weights(model, device), device):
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
        _warn_of_fallback(type(model).__name__, path)
    return path


def path_with_images(
    config: PreTrainedConfig,
    build: Callable[[PreTrainedConfig], PreTrainedModel],
    path: ForwardPath,
    image: Image,
    device: torch.device,
) -> ForwardPath | None:
    """That path as it agrees on documents with images too, if it can. Only the decoder is in question."""
    config = _tightened(config)
    vision = getattr(config, "vision_config", None)
    if vision and getattr(config, "vision_feature_layer", -1) in (-1, -2):
        for key, value in (("depth", 1), ("num_hidden_layers", 1), ("deepstack_visual_indexes", [0])):
            if key in vars(vision):
                setattr(vision, key, value)
    model = build(config)
    other = replace(path, whole_images=True) if path.uses_our_attention else replace(path, isolation="padded")
    with torch.no_grad(), running_on(model, cheap_weights(model, device), device):
        return next(filter(_PathProbe(model, device, image).agrees, [path, other]), None)


def _tightened(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key, value in _TIGHTENED.items():
        if getattr(config.get_text_config(), key, None):
            setattr(config.get_text_config(), key, value)
    return config


def confirm_path(model: PreTrainedModel, path: ForwardPath, device: torch.device) -> ForwardPath:
    """The path for a meta model as it will train, since one may pass by an adapter or a task's change."""
    slower: list[Isolation] = ["padded"] if path.isolation == "padded" else ["masked", "padded"]
    kinds = dict.fromkeys([path.isolation, *slower])
    paths = [ForwardPath(kind, fused) for kind in kinds for fused in dict.fromkeys([path.fused_head, False])]
    with torch.no_grad(), running_on(model, cheap_weights(model, device), device):
        probe = _PathProbe(model, device)
        confirmed = next((each for each in paths if probe.agrees(each)), paths[-1])
        confirmed = replace(confirmed, whole_images=path.whole_images and confirmed.uses_our_attention)
        probe.restore()
    if confirmed != path:
        _warn_of_fallback("the changed model", confirmed)
    return confirmed


def unreached_parameters(model: LanguageModel, device: torch.device) -> list[str]:
    """The trained parameters that a meta model's output doesn't depend on. An expert may just be idle."""
    with torch.enable_grad(), running_on(model.model, cheap_weights(model.model, device), device):
        waiting = [probe_output(model, device).grad_fn]
        seen = set(waiting)
        while waiting:
            fresh = {node for node, _ in getattr(waiting.pop(), "next_functions", ())} - seen
            seen |= fresh
            waiting += fresh
        reached = {getattr(node, "variable", None) for node in seen}
        return [
            name
            for name, parameter in model.model.named_parameters()
            if parameter.requires_grad and not (parameter in reached or ".experts." in name or depth_of(name))
        ]


def probe_output(model: LanguageModel, device: torch.device, image: Image | None = None) -> Tensor:
    """A number for each target of a few short conversations."""
    packed = model.pack_groups(_groups(model.model, image), device, [[], [image]] if image else ())
    if model.model.get_output_embeddings() is None:
        return model.values(packed, packed.sources_N)
    return model.log_probs(packed)


def _groups(model: PreTrainedModel, image: Image | None = None) -> list[Group]:
    ids = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=21)
    if image:
        ids[ids == model.config.image_token_id] //= 2
        return [
            Group(ids[:3], [ids[3:6]]),
            Group(np.r_[ids[6:8], image.ids, ids[8:10]], [ids[10:14], ids[14:]]),
        ]
    return [Group(ids[:3], [ids[3:8], ids[8:12]]), Group(ids[12:13], [ids[13:]])]


def _warn_of_fallback(model: str, path: ForwardPath) -> None:
    slower = [
        _SLOWER.get(path.isolation),
        None if path.fused_head else "its own output layer, with full logits",
    ]
    logger.warning(
        "The fast path differs from %s's forward pass, so this run falls back to %s.",
        model,
        " and ".join(filter(None, slower)),
    )


class _PathProbe:
    def __init__(self, model: PreTrainedModel, device: torch.device, image: Image | None = None) -> None:
        self._model, self._device, self._image = model, device, image
        self._config = model.config.get_text_config()
        self._groups = _groups(model, image)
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
        has_image = self._image and self._model.config.image_token_id in prompt
        images = image_inputs(self._model, [self._image], ids[None]) if self._image and has_image else {}
        logits = self._model(input_ids=ids[None], use_cache=False, **images).logits[0, sources]
        return logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]

    def require_causal(self) -> None:
        """A model that reads ahead would see its targets, and the padding that other rows bring about."""
        self._config._attn_implementation = self._own_attention
        prompt, (answer,) = self._groups[-1].prompt, self._groups[-1].answers
        one, other = (
            self._alone(prompt, np.r_[answer[:3], rest])[:3] for rest in (answer, answer[::-1] // 2)
        )
        short, longer = (self._alone(prompt, answer[:length])[:2] for length in (2, 3))
        if max((one - other).abs().max(), (short - longer).abs().max()) > TOLERANCE:
            keys = [key for key in ("is_decoder", "causal") if vars(self._config).get(key) is False]
            advice = f"; set model.overrides.{keys[0]} to true" if keys else ""
            raise UserError(
                f"model.path: this {type(self._model).__name__} is not causal: its output at a token depends "
                f"on the tokens after it, so it would read what it is to predict{advice}"
            )

    def restore(self) -> None:
        self._config._attn_implementation = self._own_attention

    def agrees(self, path: ForwardPath) -> bool:
        self.restore()
        try:
            actual = probe_output(LanguageModel(self._model, path), self._device, self._image)
            return bool((actual - self._expected).abs().max() < TOLERANCE)
        except Exception as error:  # An architecture that can't take the path at all differs too.
            logger.debug("%s fails: %r", path, error)
            return False
