"""LoRA adapters, through `peft`."""

import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from megatrain.config.schema import LoraConfig
from megatrain.distributed.seeds import seeded
from megatrain.errors import UserError
from megatrain.kernels.nf4 import load_bitsandbytes
from megatrain.models.extending import extend
from megatrain.models.lora_targets import ALL_LINEAR, find_targets

# As a share of a row's median distance from the others. The end of a turn has 0.016 in SmolLM2-135M and 0.15
# in its Instruct model; GPT-2's unseen tokens have 0.06, and ordinary ones over 0.3.
_INDISTINCT = 0.08
_ROWS_AT_ONCE = 4096


# Its advice is for peft's own merge. Ours unties the two weights.
warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`", module="peft")


def load_peft() -> Any:
    """It imports bitsandbytes wherever that is installed, and our way to do so must come first."""
    if find_spec("bitsandbytes"):
        load_bitsandbytes()
    import peft

    return peft


def add_adapters(
    model: nn.Module,
    config: LoraConfig,
    left_out: re.Pattern[str] | None = None,
    earlier: bytes | None = None,
) -> bytes:
    """It freezes a meta model, adds adapters to it, and gives their `adapter_config.json`.

    A run that goes on gives its `earlier` one, and so keeps the adapters that it began with.
    """
    peft = load_peft()
    assert config.rank is not None
    alpha = config.alpha or 2 * config.rank
    if earlier:
        settings = peft.LoraConfig.from_peft_type(**json.loads(earlier) | {"lora_dropout": config.dropout})
    else:
        targets = find_targets(model, config.targets, left_out)
        # An adapter on a stack of two projections has the rank of one on each, as peft gives it too.
        doubled = [rf".*\.{name}" for name in targets.doubled]
        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=alpha,
            lora_dropout=config.dropout,
            target_modules=targets.modules,
            target_parameters=targets.stacks or None,
            rank_pattern=dict.fromkeys(doubled, 2 * config.rank),
            alpha_pattern=dict.fromkeys(doubled, 2 * alpha),
            use_dora=config.dora,
            use_rslora=config.rslora,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            exclude_modules=targets.excluded,
        )
    # Before peft shortens the names, which could then match experts that weren't meant.
    stated = json.dumps(settings.to_dict(), indent=2, default=sorted).encode()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have passed exclude_modules")
            peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
    except ValueError as error:
        key = next((key for key in ("dora", "dropout") if key in str(error).lower()), "targets")
        raise UserError(f"lora.{key}: {error}") from None
    for module in model.modules():
        if hasattr(module, "get_delta_factors") and module.num_experts == 1:
            extend(module, _ScaledApart)
    if config.targets == ALL_LINEAR and not earlier:
        return json.dumps(settings.to_dict(), indent=2, default=sorted).encode()
    return stated


class _ScaledApart:
    """An adapter on a bare matrix. peft scales its product in place, which selective checkpointing keeps."""

    def get_delta_weight(self: Any, name: str) -> torch.Tensor:
        product = self.lora_B[name].weight.float() @ self.lora_A[name].weight.float()
        return ((product.T if self.fan_in_fan_out else product) * self.scaling[name]).to(self.get_param())


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def name_in_base(name: str) -> str:
    """What a parameter was called before its layer was adapted. Fused experts are wrapped once per matrix."""
    return ".".join(part for part in name.split(".") if part != "base_layer")


def initial_adapter(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """A factor's first value is as in `peft`, which makes one of the two zero, but seeded by name."""
    with seeded(torch.device("cpu"), seed, "weights", name):
        if ".lora_A." in name:
            return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))
        return torch.randn(shape) if ".lora_embedding_B." in name else torch.zeros(shape)


def weight_under(name: str) -> str | None:
    """The name of the base's weight that DoRA's magnitudes of that name start from."""
    layer, is_magnitude, _ = name.partition(".lora_magnitude_vector.")
    return f"{layer}.weight" if is_magnitude else None


def initial_magnitudes(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """The magnitudes that leave the layer's output as it was."""
    rows = weight.T if isinstance(layer, Conv1D | nn.Embedding) else weight.flatten(1)
    return rows.float().norm(dim=1)


def untrained_rows(head_VD: torch.Tensor, ids: list[int]) -> list[int]:
    """The tokens that a frozen output layer can't single out.

    Tokens that never were a target all got the same gradients, so their rows are nearly equal. Rows that were
    added afterwards are zero or the mean.
    """
    rows_ND, parts = head_VD[ids].float(), head_VD.split(_ROWS_AT_ONCE)
    mean_D = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(head_VD)
    others = (*parts, torch.stack([mean_D, torch.zeros_like(mean_D)]))
    distances_NV = torch.cat([torch.cdist(rows_ND, part.float()) for part in others], 1)
    distances_NV[range(len(ids)), ids] = torch.inf
    is_untrained_N = distances_NV.amin(1) < _INDISTINCT * distances_NV.median(1).values
    return [each for each, is_untrained in zip(ids, is_untrained_N.tolist(), strict=True) if is_untrained]


def as_one_product(layer: Any, input_NE: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An input and a weight whose product is the linear layer's, with its adapter as further columns."""
    if not hasattr(layer, "lora_A") or layer.disable_adapters:
        return input_NE, layer.weight
    (name,) = layer.active_adapters
    reduced_NR = layer.lora_A[name](layer.lora_dropout[name](input_NE)) * layer.scaling[name]
    return torch.cat([input_NE, reduced_NR], 1), torch.cat([layer.weight, layer.lora_B[name].weight], 1)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # peft's own switch also toggles `requires_grad`, which an engine's gathered parameters must keep.
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
