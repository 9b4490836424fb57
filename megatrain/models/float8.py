"""float8 matrix products in the blocks' linear layers, through `torchao`."""

import logging
from dataclasses import replace

import torch
from torch import nn

from megatrain.errors import UserError

logger = logging.getLogger(__name__)

_ALIGNMENT = 16


def use_float8(blocks: list[nn.Module], device: torch.device) -> None:
    """Parameters keep their names and precision. Each row of each operand gets its own scale."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise UserError("model.float8 needs torchao; install megatrain's float8 extra") from None
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            "model.float8 needs a GPU with float8 (Ada, Hopper or later); turn it off on this one"
        )
    if device.type == "cpu":
        logger.warning("model.float8 is emulated on a CPU: it rounds as on a GPU, and is slower than bf16.")
    if blocks and not any(_fits(layer, name) for block in blocks for name, layer in block.named_modules()):
        raise UserError(f"model.float8: no linear layer in the blocks has sizes that divide by {_ALIGNMENT}")
    # A packed micro-batch has any number of tokens, and that is the inner size of a weight's gradient.
    config = replace(
        Float8LinearConfig.from_recipe_name("rowwise"), pad_inner_dim=True, emulate=device.type == "cpu"
    )
    for block in blocks:
        before = dict(block.named_modules())
        convert_to_float8_training(block, module_filter_fn=_fits, config=config)
        for name, layer in block.named_modules():  # A tensor split's collectives are hooks.
            vars(layer).update({key: hooks for key, hooks in vars(before[name]).items() if "hooks" in key})


def _fits(layer: nn.Module, name: str) -> bool:
    """Adapters are too small to gain, and a router's choice of experts is too sensitive."""
    if type(layer) is not nn.Linear or "lora_" in name or name.endswith(("gate", "router")):
        return False
    return layer.in_features % _ALIGNMENT == 0 and layer.out_features % _ALIGNMENT == 0
