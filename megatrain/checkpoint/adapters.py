"""A LoRA checkpoint as a merged model, or as a folder that peft loads."""

import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.errors import UserError
from megatrain.models.hf.weight_files import (
    FINGERPRINT_KIND,
    find_weight_files,
    fingerprint_weights,
    owner_names,
    read_pretrained,
    tensor_shapes,
)
from megatrain.models.lora import name_in_base

ADAPTER_CONFIG = "adapter_config.json"


def peft_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """The trained tensors under the keys of peft's own files."""
    for name in checkpoint.weight_shapes():
        key = name.replace(".default.", ".").removesuffix(".default") if ".lora_" in name else name
        yield f"base_model.model.{key}", checkpoint.read(f"model/{name}")


def peft_config(checkpoint: Checkpoint) -> dict[str, Any]:
    files, base = checkpoint.model_files(), checkpoint.state["base"]
    architectures = json.loads(files.get("config.json", b"{}")).get("architectures") or []
    config = {**_adapter_settings(checkpoint), "inference_mode": True}
    config.update(base_model_name_or_path=base["source"], revision=base.get("revision"))
    if architectures:
        is_classifier = architectures[0].endswith("ForSequenceClassification")
        config["task_type"] = "SEQ_CLS" if is_classifier else "CAUSAL_LM"
    return config


class MergedWeights:
    """The base's weights with the adapters added, one tensor at a time."""

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel, allow_pickle: bool = False) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._base_files = _base_files(checkpoint, allow_pickle)
        self._layers = _adapted_layers(checkpoint, model)
        self._owners = owner_names(model)
        trained = [name for name in checkpoint.weight_shapes() if ".lora_" not in name]
        self._trained = {name_in_base(name): name for name in trained}
        # An adapter on one side of a tie leaves two different matrices.
        tied = {owner for name, owner in self._owners.items() if name != owner}
        self.is_untied = any(self._owners[name] in tied for name in self._layers)
        self.names = [name for name, owner in self._owners.items() if name == owner or self.is_untied]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        expected, found = tensor_shapes(self._model), {}
        for owner, weight in self._unmerged():
            found[owner] = tuple(weight.shape)
            if found[owner] == expected.get(owner):
                yield from (
                    (name, self._merged(name, weight)) for name in self.names if self._owners[name] == owner
                )
        if differences := describe_differences(found, "the weights", expected, "the architecture"):
            raise UserError(f"{self._checkpoint.path} and its base don't make a whole model:\n{differences}")

    def _unmerged(self) -> Iterator[tuple[str, torch.Tensor]]:
        base = read_pretrained(self._model, self._base_files)
        yield from ((name, weight) for name, weight in base if name not in self._trained)
        yield from ((name, self._checkpoint.read(f"model/{key}")) for name, key in self._trained.items())

    def _merged(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        for path, layer in self._layers.get(name, ()):
            own = [key for key, _ in layer.named_parameters() if key.startswith("lora_")]
            factors = {key: self._checkpoint.read(f"model/{path}.{key}").float() for key in own}
            weight = weight.float() + _delta(layer, factors, weight)
        return weight


def _delta(layer: Any, factors: dict[str, torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    layer = deepcopy(layer).float()
    layer.load_state_dict(factors, strict=False, assign=True)
    if name := getattr(layer, "parameter_name", None):
        # peft puts the delta of a fused parameter on that parameter's device.
        setattr(layer.get_base_layer(), name, torch.nn.Parameter(weight.float()))
    with torch.no_grad():
        return layer.get_delta_weight("default")


def _adapter_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if (text := checkpoint.model_files().get(ADAPTER_CONFIG)) is None:
        raise UserError(f"{checkpoint.path} names a base model but has no {ADAPTER_CONFIG}")
    return json.loads(text)


def _base_files(checkpoint: Checkpoint, allow_pickle: bool) -> list[Path]:
    base = checkpoint.state["base"]
    try:
        files = find_weight_files(base["source"], base.get("revision"), allow_pickle)
    except UserError as error:
        raise UserError(f"the adapters in {checkpoint.path} need their base model, but {error}") from None
    recorded = str(base.get("fingerprint"))
    if recorded.startswith(FINGERPRINT_KIND) and recorded != fingerprint_weights(files):
        raise UserError(
            f"the weights in {base['source']} are no longer those that {checkpoint.path} was trained on; "
            "put the original base back, or export with --adapter"
        )
    return files


def _adapted_layers(checkpoint: Checkpoint, model: PreTrainedModel) -> dict[str, list[tuple[str, Any]]]:
    """For each adapted weight, peft's empty layers and their paths. They know each weight's layout."""
    import peft
    from peft.tuners.lora import LoraLayer

    config = peft.LoraConfig.from_peft_type(**{**_adapter_settings(checkpoint), "modules_to_save": None})
    with torch.device("meta"):
        adapted = peft.inject_adapter_in_model(config, deepcopy(model), low_cpu_mem_usage=True)
    expected = {name: shape for name, shape in tensor_shapes(adapted).items() if ".lora_" in name}
    stored = {name: shape for name, shape in checkpoint.weight_shapes().items() if ".lora_" in name}
    if differences := describe_differences(stored, "the checkpoint", expected, ADAPTER_CONFIG):
        raise UserError(f"the adapters in {checkpoint.path} don't fit their config:\n{differences}")
    layers: dict[str, list[tuple[str, Any]]] = {}
    for path, layer in adapted.named_modules():
        if isinstance(layer, LoraLayer):
            if layer.lora_variant or any(layer.lora_bias.values()):
                raise UserError(f"only plain LoRA can be merged; export {checkpoint.path} with --adapter")
            weight = f"{name_in_base(path)}.{getattr(layer, 'parameter_name', 'weight')}"
            layers.setdefault(weight, []).append((path, layer))
    return layers
