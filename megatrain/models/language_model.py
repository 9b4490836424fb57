"""A `transformers` model run on packed micro-batches."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatrain.kernels.attention import PACKED_ATTENTION, layout_for_model
from megatrain.kernels.divergence import Divergence, Prediction, summed_divergence
from megatrain.kernels.fused_loss import (
    Head,
    Scores,
    score_logits,
    score_targets,
    summed_cross_entropy,
    summed_loss,
)
from megatrain.kernels.image_attention import ImageSpans
from megatrain.kernels.packing import Group, Image, Packed, pack_groups, to_device
from megatrain.models.hf.architecture import base_model
from megatrain.models.hf.images import image_inputs, packed_positions
from megatrain.models.hf.mtp import by_depth, ids_ahead, prediction_layers, run_with_layers
from megatrain.models.hf.packed_layers import Documents, prepare_for_packing
from megatrain.models.hf.rotary_scaling import LengthScaling, positions_before_padding
from megatrain.models.lora import as_one_product
from megatrain.models.routing import Routing

Isolation = Literal["packed", "hybrid", "masked", "padded"]


@dataclass(frozen=True)
class ForwardPath:
    isolation: Isolation = "packed"
    """How documents are kept apart: by our attention; by that, with recurrent layers run on each document;
    by the model's own mask; or in a padded batch."""
    fused_head: bool = True
    whole_images: bool = False
    """An image's tokens all see each other."""
    attention: str = field(default="plain", compare=False)
    """The kernel that computes our attention."""

    @property
    def uses_our_attention(self) -> bool:
        return self.isolation in ("packed", "hybrid")

    @property
    def is_fast(self) -> bool:
        return self.uses_our_attention and self.fused_head


def own_attention(model: PreTrainedModel) -> str:
    """The one that takes the model's masks and cache."""
    config = model.config.get_text_config()
    if config._attn_implementation != PACKED_ATTENTION:
        return config._attn_implementation
    return "sdpa" if model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None) else "eager"


def logit_scale(config: Any) -> float:
    """The factor that a model applies to its output layer's product."""
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale * getattr(config, "lm_head_multiplier", 1.0)


@dataclass(frozen=True)
class AtTargets:
    """The model's output at the targets that this rank computes: all of them, unless the model is split."""

    output_NX: Tensor
    targets_N: Tensor
    router_sums: Tensor | None
    further: Sequence["AtTargets"] = field(default=(), kw_only=True)
    """Each prediction layer's, where they were asked for."""

    def gathered(self, values_NX: Tensor) -> Tensor:
        """The values of all targets, from those of this rank's."""
        return values_NX

    def summed(self, sums: Tensor) -> Tensor:
        """The sums over all targets, from those over this rank's."""
        return sums


class LanguageModel:
    """Its methods read the weights, so they run inside an engine's `infer` or `accumulate`."""

    def __init__(self, model: PreTrainedModel, path: ForwardPath) -> None:
        self.model, self.path = model, path
        self.compiled, self.matmul = False, "plain"
        self.routing: Routing | None = None
        self.mtp_scales = [1.0] * len(prediction_layers(model))
        """For each prediction layer, the global batch's targets as a multiple of those that it predicts."""
        self.running: Packed | None = None
        """The micro-batch of the latest forward pass, for hooks."""
        self._config = model.config.get_text_config()
        self._backbone = base_model(model)
        self.scaling = LengthScaling(model)
        if path.uses_our_attention:
            self._config._attn_implementation = PACKED_ATTENTION
            prepare_for_packing(self._backbone)
        elif getattr(self._config, "attn_logit_softcapping", None):
            self._config._attn_implementation = "eager"  # PyTorch's kernel would leave the cap out.

    def pack_groups(
        self, groups: Sequence[Group], device: torch.device, images: Sequence[Sequence[Image]] = ()
    ) -> Packed:
        """A micro-batch that computes each prompt once, if the model allows it. `images` go by prompt."""
        shares = self.path.isolation == "packed"
        parted = [self.sharing_a_prompt(group) for group in groups]
        copies = (
            len(parts if shares else group.answers) for group, parts in zip(groups, parted, strict=True)
        )
        ordered = [image for own, count in zip(images, copies, strict=False) for image in [*own] * count]
        packed = pack_groups([part for parts in parted for part in parts], device, shares)
        return replace(packed, images=ordered)

    def sharing_a_prompt(self, group: Group) -> list[Group]:
        """The group, or each answer alone where its length decides how the prompt's positions are scaled."""
        prompt, answers, masks = group
        if not self.scaling.affects(len(prompt) + max(map(len, answers), default=0)):
            return [group]
        return [Group(prompt, [each], masks and [masks[index]]) for index, each in enumerate(answers)]

    def next_token_loss(
        self, packed: Packed, z_weight: float = 0.0, mtp_weight: float = 0.0
    ) -> dict[str, Tensor]:
        """The loss summed over targets; and where it has further terms, each part before weighting.

        Without gradients, as in evaluation, the loss is the cross-entropy alone.
        """
        at = self._at_targets(packed, self.path.fused_head, ahead=bool(self.mtp_scales))
        total, scores = self._cross_entropy(at, z_weight)
        sums = [total, -scores.log_probs_N.sum(), scores.log_partitions_N.square().sum()]
        sums += [self._cross_entropy(each, 0.0)[0] for each in at.further]
        total, cross_entropy, z_loss, *further = at.summed(torch.stack(sums))
        parts = {"cross_entropy": cross_entropy} | ({"z_loss": z_loss} if z_weight else {})
        if further:
            if torch.is_grad_enabled():
                further = [each * scale for each, scale in zip(further, self.mtp_scales, strict=True)]
            parts["mtp_loss"] = torch.stack(further).mean()
            total = total + mtp_weight * parts["mtp_loss"]
        if self.routing and at.router_sums is not None:
            for name, term in self.routing.losses(at.router_sums, packed).items():
                parts[name], total = term, total + self.routing.weights[name] * term
        loss = total if torch.is_grad_enabled() else cross_entropy
        return {"loss": loss} | (parts if len(parts) > 1 else {})

    def log_probs(self, packed: Packed, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, without the full logits."""
        return self.score(packed, temperature).log_probs_N

    def logits(self, packed: Packed) -> Tensor:
        """The logits that predict each target, in fp32. They take a vocabulary's worth of memory each."""
        return self._at_targets(packed, backbone=False).output_NX.float()

    def score(self, packed: Packed, temperature: float = 1.0, entropy: bool = False) -> Scores:
        at = self._at_targets(packed, self.path.fused_head)
        if self.path.fused_head:
            hidden_NE, head = self._head(at.output_NX, temperature)
            scores = score_targets(hidden_NE, at.targets_N, head, entropy)
        else:
            scores = score_logits(at.output_NX.float() / temperature, at.targets_N, entropy)
        whole = at.gathered(torch.stack([part for part in scores if part is not None], 1)).T.contiguous()
        return Scores(whole[0], whole[1], whole[2].detach() if entropy else None)

    def predict(self, packed: Packed) -> Prediction:
        return self._predict(packed)[0]

    def grade(self, packed: Packed) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and whether it is the likeliest token, without gradients."""
        prediction, at = self._predict(packed)
        log_probs_N, is_likeliest_N = at.gathered(prediction.grade(at.targets_N)).unbind(1)
        return log_probs_N, is_likeliest_N.bool()

    def divergence_loss(self, packed: Packed, teacher: Prediction, rule: Divergence) -> dict[str, Tensor]:
        """The summed loss, with its parts if it has two. Without gradients it is the divergence alone."""
        student, at = self._predict(packed)
        sums = summed_divergence(student, teacher, at.targets_N, rule)
        total, divergence, cross_entropy = at.summed(torch.stack(sums))
        parts = (
            {"divergence": divergence, "cross_entropy": cross_entropy} if rule.cross_entropy_weight else {}
        )
        return {"loss": total if torch.is_grad_enabled() else divergence} | parts

    def values(self, packed: Packed, tokens: Tensor) -> Tensor:
        """A scalar head's output at those tokens."""
        (hidden_TE,), _ = self._run(packed, backbone=True)
        return self.model.score(hidden_TE.index_select(0, tokens))[:, 0].float()

    def _cross_entropy(self, at: AtTargets, z_weight: float) -> tuple[Tensor, Scores]:
        if self.path.fused_head:
            hidden_NE, head = self._head(at.output_NX)
            return summed_cross_entropy(hidden_NE, at.targets_N, head, z_weight)
        scores = score_logits(at.output_NX.float(), at.targets_N, entropy=False)
        return summed_loss(scores, z_weight), scores

    def _predict(self, packed: Packed) -> tuple[Prediction, AtTargets]:
        at = self._at_targets(packed, self.path.fused_head)
        return Prediction(*self._head(at.output_NX) if self.path.fused_head else (at.output_NX, None)), at

    def _at_targets(self, packed: Packed, backbone: bool, *, ahead: bool = False) -> AtTargets:
        outputs, router_sums = self._run(packed, backbone, ahead=ahead)
        at, *further = (
            AtTargets(output_TX.index_select(0, own.sources_N), own.targets_N, router_sums)
            for output_TX, own in zip(outputs, by_depth(packed), strict=False)
        )
        return replace(at, further=further)

    def _run(
        self, packed: Packed, backbone: bool, held: slice = slice(None), ahead: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """The hidden state (of the backbone) or logits of each token `held`, and the routers' sums.

        The model's own output comes first, and with `ahead` each prediction layer's follows.
        """
        self.running = packed
        inputs, real_tokens = self._inputs(packed)
        forward = partial(self._backbone if backbone else self.model, **inputs, use_cache=False)
        embed = partial(self._embed_ahead, packed)
        with self.routing.watching() if self.routing else nullcontext():
            own, further = run_with_layers(self.model, forward, embed) if ahead else (forward(), [])
        if backbone:
            outputs = [each.flatten(0, -2) for each in (own.last_hidden_state, *further)]
        else:
            head = self.model.get_output_embeddings()
            outputs = [each.flatten(0, -2) for each in (own.logits, *map(head, further))]
        sums = self.routing.sums(packed, real_tokens, held) if self.routing else None
        return [each if real_tokens is None else each[real_tokens] for each in outputs], sums

    def _embed_ahead(self, packed: Packed, depth: int) -> Tensor:
        return self.model.get_input_embeddings()(self._as_input(ids_ahead(packed, depth), packed))

    def _as_input(self, ids_T: Tensor, packed: Packed) -> Tensor:
        """Padding comes last in each row, so no real token of a causal model sees it."""
        if self.path.isolation != "padded":
            return ids_T[None]
        documents = ids_T.split([segment.end - segment.start for segment in packed.segments])
        return nn.utils.rnn.pad_sequence(list(documents), batch_first=True)

    def _inputs(self, packed: Packed) -> tuple[dict[str, Any], Tensor | None]:
        if self.path.isolation == "padded":
            lengths = [segment.end - segment.start for segment in packed.segments]
            ids = self._as_input(packed.input_ids_T, packed)
            real = np.flatnonzero(np.arange(max(lengths)) < np.array(lengths)[:, None])
            more = image_inputs(self.model, packed.images, ids) if packed.images else {}
            if self.scaling.affects(max(lengths)):
                more["position_ids"] = positions_before_padding(to_device(lengths, ids.device), max(lengths))
            return {"input_ids": ids, **more}, to_device(real, ids.device)
        # With an attention mask, even of ones, transformers would let the documents see each other.
        inputs: dict[str, Any] = {
            "input_ids": packed.input_ids_T[None],
            "position_ids": packed.position_ids_T[None],
        }
        if self.path.uses_our_attention:
            inputs["attention_layout"] = layout_for_model(self.model, packed, self.path.attention)
        if packed.images:
            inputs |= image_inputs(self.model, packed.images, inputs["input_ids"])
            inputs["position_ids"] = packed_positions(self._backbone, packed, inputs)
            if self.path.whole_images:
                spans = ImageSpans.of(packed, self.model.config.image_token_id)
                inputs["attention_layout"] = replace(inputs["attention_layout"], images=spans)
        if self.path.isolation == "hybrid":
            inputs["documents"] = Documents.of(packed)
        return inputs, None

    def _head(self, hidden_NE: Tensor, temperature: float = 1.0) -> tuple[Tensor, Head]:
        """The output layer as one matrix product, and its input."""
        layer, config = self.model.get_output_embeddings(), self._config
        scale, softcap = logit_scale(config), getattr(config, "final_logit_softcapping", None)
        hidden_NE, weight_VE = as_one_product(layer, hidden_NE.to(layer.weight.dtype))
        return hidden_NE, Head(
            weight_VE, layer.bias, scale, softcap, temperature, self.compiled, matmul=self.matmul
        )
