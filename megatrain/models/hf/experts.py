"""The layers of a mixture of experts, as `transformers` builds them."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatrain.models.extending import extend
from megatrain.models.hf.internals import GroupedExperts

BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


@dataclass(frozen=True)
class Mixture:
    name: str
    """The name of the module that holds the experts and their router."""
    experts: Any
    """A layer's experts, stacked in each weight. It takes tokens, each one's experts, and their weights."""
    router: nn.Module | None
    """Its logits are the first thing that it returns. None where tokens go by a fixed table."""
    bias: tuple[nn.Module, str] | None
    """The routing bias's owner and name. It takes part in choosing experts but not in weighing them."""


def find_mixtures(model: nn.Module) -> list[Mixture]:
    mixtures = []
    for name, owner in model.named_modules():
        experts = _unwrapped(getattr(owner, "experts", None))
        if not (hasattr(experts, "has_gate") or type(experts).__name__ == "DbrxExperts"):
            continue
        router = getattr(owner, "gate", getattr(owner, "router", None))
        if router is not None and hasattr(router, "per_expert_scale"):  # Gemma 4's returns probabilities.
            router = router.proj
        biases = ((inner, key) for inner in owner.modules() for key in BIAS_NAMES if _holds(inner, key))
        mixtures.append(
            Mixture(name, experts, None if hasattr(router, "tid2eid") else router, next(biases, None))
        )
    return mixtures


def has_routers(model: nn.Module) -> bool:
    """It also finds those that `find_mixtures` doesn't know, such as JetMoE's."""
    return any(name.endswith((".router", ".router_gate")) for name, _ in model.named_modules())


def route_sparsely(moe: Any) -> None:
    """Llama 4 runs every expert on every token, and gives zeros to those that weren't chosen."""
    extend(_unwrapped(moe.router), _LogitsAlone)
    extend(_unwrapped(moe.experts), GroupedExperts)
    extend(moe, _RoutedSparsely)


class _LogitsAlone:
    forward = nn.Linear.forward


class _RoutedSparsely:
    def forward(self: Any, hidden_BTE: Tensor) -> tuple[Tensor, Tensor]:
        hidden_TE = hidden_BTE.flatten(0, -2)
        logits_TX = self.router(hidden_TE)
        top_TK, chosen_TK = logits_TX.topk(self.top_k)
        inputs_TKE = hidden_TE[:, None] * top_TK.float().sigmoid().to(hidden_TE.dtype)[..., None]
        outputs = self.experts(
            inputs_TKE.flatten(0, 1), chosen_TK.view(-1, 1), torch.ones_like(top_TK).view(-1, 1)
        )
        return self.shared_expert(hidden_TE) + outputs.view_as(inputs_TKE).sum(1), logits_TX


def _unwrapped(module: Any) -> Any:
    """LoRA wraps experts once for each of their weights."""
    return _unwrapped(module.base_layer) if hasattr(module, "base_layer") else module


def _holds(module: nn.Module, key: str) -> bool:
    return module._buffers.get(key, module._parameters.get(key)) is not None


def own_balancing_weight(model: PreTrainedModel) -> float:
    """The weight of the balancing loss that the model adds to its own loss, or 0 if it has none."""
    has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    return getattr(model, "router_aux_loss_coef", 0.0) if has_loss else 0.0
