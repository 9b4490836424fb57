"""The tensors that stay in fp32 in a 16-bit model."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from megatrain.models.hf.experts import BIAS_NAMES
from megatrain.models.hf.internals import fp32_pattern
from megatrain.models.lora import is_adapter, name_in_base


def kept_in_fp32(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Routing biases, and the parameters that the architecture lists, such as its routers."""
    if not isinstance(model, PreTrainedModel):
        return []
    pattern = fp32_pattern(model, BIAS_NAMES)
    plain = (name for name in names if not (is_adapter(name) or name.endswith("_nf4")))
    return [name for name in plain if pattern.search(name_in_base(name))]


def unrounded_names(model: PreTrainedModel) -> set[str]:
    """Those, and the buffers, which no engine casts."""
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return buffers | set(kept_in_fp32(model, model.state_dict()))
