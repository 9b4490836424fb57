"""The model that a config.json describes, built without memory, for the names of its tensors."""

import os

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from megatrain.errors import UserError
from megatrain.models.hf.weight_files import owner_names


def empty_model(
    source: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            return _build(config, trust_remote_code)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"can't build the architecture of {os.fspath(source)}: {reason}") from None


def tensor_shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes that a checkpoint holds: parameters and persistent buffers, tied ones once."""
    tensors = model.state_dict()
    return {name: tuple(tensors[name].shape) for name in owner_names(model).values()}


def is_classifier(config: transformers.PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _build(config: transformers.PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    auto_class = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
    return auto_class.from_config(config, trust_remote_code=trust_remote_code)
