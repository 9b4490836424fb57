"""LoRA adapters, in a checkpoint or in a folder of peft's, and the model that they make with their base."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from megatrain.checkpoint.frozen import frozen_location
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.errors import UserError, listed
from megatrain.models.hf.architecture import read_architecture, sees_images
from megatrain.models.hf.file_layout import FileLayout, owner_names
from megatrain.models.hf.internals import LazyTensors, find_routes
from megatrain.models.hf.mtp import with_layers_of
from megatrain.models.hf.weight_files import (
    FINGERPRINT_KIND,
    find_weight_files,
    fingerprint_weights,
    tensor_shapes,
)
from megatrain.models.lora import is_adapter, load_peft, name_in_base, weight_under
from megatrain.models.quantization import as_quantized, quantizable

ADAPTER_CONFIG = "adapter_config.json"
TRAINED_CONFIG = "trained_config.json"
"""The model's `config.json` in an exported adapter, which may differ from the base's."""
NF4_BASE = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
"""Its `quantization_config` if the adapter was trained under `model.quantize`."""

_PEFT_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE_IT = "merge it with peft's merge_and_unload, and name the result"


@dataclass(frozen=True)
class Adapter:
    path: str
    settings: dict[str, Any]
    """Its `adapter_config.json`."""
    tensors: LazyTensors
    has_peft_keys: bool
    """Otherwise the tensors are named as in the adapted module."""
    on_nf4: bool = False
    """It was trained on its base's quantized values."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Adapter":
        if (text := checkpoint.model_files().get(ADAPTER_CONFIG)) is None:
            raise UserError(f"{checkpoint.path} names a base model but has no {ADAPTER_CONFIG}")
        tensors = {name: partial(checkpoint.read, f"model/{name}") for name in checkpoint.weight_shapes()}
        on_nf4 = bool(checkpoint.state["base"].get("quantize"))
        return cls(checkpoint.path, json.loads(text), tensors, has_peft_keys=False, on_nf4=on_nf4)


def peft_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """The trained tensors under the keys of peft's own files."""
    for name in checkpoint.weight_shapes():
        yield peft_key(name), checkpoint.read(f"model/{name}")


def peft_key(name: str) -> str:
    key = name.replace(".default.", ".").removesuffix(".default") if is_adapter(name) else name
    return _PEFT_PREFIX + (key.removesuffix(".weight") if weight_under(name) else key)


def peft_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `adapter_config.json` with which peft builds the class of model that was trained."""
    trained, base = json.loads(checkpoint.model_files().get("config.json", b"{}")), checkpoint.state["base"]
    config = {**Adapter.of(checkpoint).settings, "inference_mode": True}
    config.update(base_model_name_or_path=frozen_location(checkpoint), revision=base.get("revision"))
    if not (kind := next(iter(trained.get("architectures") or ()), None)):
        return config
    if kind.endswith("ForSequenceClassification"):
        return config | {"task_type": "SEQ_CLS"}
    if "auto_map" in trained or not sees_images(
        read_architecture(str(checkpoint.model_folder()), None, False)
    ):
        return config | {"task_type": "CAUSAL_LM"}
    # peft has no task for such a model, and as a causal LM some are built without their towers.
    mapping = {"base_model_class": kind, "parent_library": "transformers"}
    return config | {"task_type": None, "auto_mapping": mapping}


def base_files(checkpoint: Checkpoint, allow_pickle: bool) -> list[Path]:
    base = checkpoint.state["base"]
    try:
        files = find_weight_files(
            frozen_location(checkpoint, allow_pickle), base.get("revision"), allow_pickle
        )
    except UserError as error:
        raise UserError(f"the adapters in {checkpoint.path} need their base model, but {error}") from None
    recorded = str(base.get("fingerprint"))
    if recorded.startswith(FINGERPRINT_KIND) and recorded != fingerprint_weights(files):
        raise UserError(
            f"the weights in {base['source']} are no longer those that {checkpoint.path} was trained on; "
            "put the original base back, or export with --adapter"
        )
    return files


class Merge:
    """An adapter fitted to a meta model. Making one reads nothing of the base."""

    def __init__(self, adapter: Adapter, model: PreTrainedModel) -> None:
        model = with_layers_of(model, adapter.tensors)
        self._adapter, self.model, self._owners = adapter, model, owner_names(model)
        adapted, config = _adapted(adapter, model)
        self._factors, self._whole, self._rows = _sorted_tensors(adapter, model, adapted, config)
        self._layers = self._adapted_layers(adapted)
        # A task may have given the model parameters of its own.
        added = {name: tuple(read().shape) for name, read in self._whole.items() if name not in self._owners}
        self._owners |= {name: name for name in added}
        # A change to one side of a tie leaves two different matrices. peft trains a copy of a saved module.
        is_tied_by_peft = adapter.settings.get("ensure_weight_tying")
        copies = set() if is_tied_by_peft else set(filter(self._is_saved_whole, self._whole))
        tied = {owner for name, owner in self._owners.items() if name != owner}
        self.is_untied = any(self._owners[name] in tied for name in {*self._layers, *copies})
        tensors = model.state_dict()
        names = [name for name, owner in self._owners.items() if name == owner or self.is_untied]
        self.shapes = {name: tuple(tensors[name].shape) for name in names if name not in added} | added
        self._shared = {self._owners[n]: read for n, read in self._whole.items() if n not in copies}
        self._quantized = quantizable(model) if adapter.on_nf4 else {}

    def weight(self, base: FileLayout, name: str) -> torch.Tensor:
        """The base's tensor of that name, with the adapter in it."""
        owner = self._owners[name]
        if read := self._whole.get(name) or self._shared.get(owner):
            weight = read()
        elif name not in base:
            raise UserError(f"neither {self._adapter.path} nor its base has {name}")
        else:
            weight = base.read(name)
            weight = as_quantized(self.model, owner, weight) if self._quantized.get(owner) else weight
        if tuple(weight.shape) != self.shapes[name]:
            raise UserError(
                f"{self._adapter.path} and its base don't make a whole model: {name} is "
                f"{list(weight.shape)}, and the architecture needs {list(self.shapes[name])}"
            )
        return self._merged(name, weight)

    def _merged(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        for path, empty in self._layers.get(name, ()):
            layer = deepcopy(empty).float()
            own = [key for key, _ in layer.named_parameters() if key.startswith("lora_")]
            factors = {key: self._factors[f"{path}.{key}"]().float() for key in own}
            layer.load_state_dict(factors, strict=False, assign=True)
            base, attribute = layer.get_base_layer(), name.rpartition(".")[2]
            setattr(base, attribute, torch.nn.Parameter(weight.to(torch.float32, copy=True)))
            with torch.no_grad():
                layer.merge()
            weight = getattr(base, attribute).detach()
        if rows := self._rows.get(name) or self._rows.get(self._owners[name]):
            weight = weight.float().index_copy(0, torch.tensor(rows[0]), rows[1].float())
        return weight

    def _is_saved_whole(self, name: str) -> bool:
        modules = self._adapter.settings.get("modules_to_save") or ()
        return any(f".{module}." in f".{name}" for module in modules)

    def _adapted_layers(self, adapted: torch.nn.Module) -> dict[str, list[tuple[str, Any]]]:
        """Each adapted weight's empty peft layers, which know its layout, with their paths."""
        from peft.tuners.lora import LoraLayer

        expected = {
            name: shape
            for name, shape in tensor_shapes(adapted).items()
            if is_adapter(name) and not self._is_saved_whole(name)
        }
        owners = owner_names(adapted)
        stored = {owners.get(name, name): read for name, read in self._factors.items()}
        shapes = {name: tuple(read().shape) for name, read in stored.items()}
        if differences := describe_differences(shapes, "the adapter", expected, ADAPTER_CONFIG):
            raise UserError(f"the adapters in {self._adapter.path} don't fit their config:\n{differences}")
        self._factors = {name: stored[owner] for name, owner in owners.items() if owner in stored}
        layers: dict[str, list[tuple[str, Any]]] = {}
        for path, layer in adapted.named_modules():
            if isinstance(layer, LoraLayer) and not self._is_saved_whole(f"{path}."):
                if any(layer.lora_bias.values()) or (layer.lora_variant and not layer.use_dora["default"]):
                    raise UserError(f"{self._adapter.path} is neither plain LoRA nor DoRA; {_MERGE_IT}")
                weight = f"{name_in_base(path)}.{getattr(layer, 'parameter_name', 'weight')}"
                layers.setdefault(weight, []).append((path, layer))
        return layers


def _adapted(adapter: Adapter, model: PreTrainedModel) -> tuple[torch.nn.Module, Any]:
    """A copy of the meta model with the adapter's empty layers, and peft's config of them."""
    peft, settings = load_peft(), adapter.settings
    if (kind := settings.get("peft_type")) != "LORA":
        raise UserError(f"the adapter in {adapter.path} is of the type {kind}, not LoRA; {_MERGE_IT}")
    if settings.get("layer_replication") or str(settings.get("init_lora_weights")).startswith(
        _CHANGES_THE_BASE
    ):
        raise UserError(f"the adapter in {adapter.path} also changes its base; {_MERGE_IT}")
    plain = {"modules_to_save": None, "trainable_token_indices": None, "init_lora_weights": True}
    try:
        config = peft.LoraConfig.from_peft_type(**settings | plain)
        with torch.device("meta"):
            return peft.inject_adapter_in_model(config, deepcopy(model), low_cpu_mem_usage=True), config
    except (ValueError, TypeError) as error:
        raise UserError(f"the adapter in {adapter.path} doesn't fit its base: {error}") from None


def _sorted_tensors(
    adapter: Adapter, model: PreTrainedModel, adapted: Any, config: Any
) -> tuple[LazyTensors, LazyTensors, dict[str, tuple[list[int], torch.Tensor]]]:
    """The factors by their names in `adapted`; whole weights and single rows by theirs in `model`."""
    stored = {key.removeprefix(_PEFT_PREFIX): read for key, read in adapter.tensors.items()}
    factors = {key: read for key, read in stored.items() if is_adapter(key)}
    token_keys = [key for key in stored if key.endswith(_TOKEN_ROWS)]
    whole = {
        name_in_base(key).replace(".token_adapter.", "."): read
        for key, read in stored.items()
        if key not in factors and key not in token_keys and not _is_second_copy(key, stored)
    }
    if not adapter.has_peft_keys:
        return factors, whole, {}
    factors = {f"{key}.weight" if key.endswith("magnitude_vector") else key: factors[key] for key in factors}
    factors, whole = _converted(adapter, adapted, factors, config), _converted(adapter, model, whole, None)
    rows, indices = {}, adapter.settings.get("trainable_token_indices") or []
    for key in token_keys:
        path, ids = key.removesuffix(_TOKEN_ROWS), indices
        if isinstance(indices, dict):
            ids = next((each for module, each in indices.items() if path.endswith(module)), [])
        values = stored[key]()
        if f"{path}.weight" not in model.state_dict() or len(ids) != len(values):
            raise UserError(f"{key} in {adapter.path} doesn't fit its config; {_MERGE_IT}")
        rows[f"{path}.weight"] = ids, values
    return factors, whole, rows


def _is_second_copy(key: str, stored: LazyTensors) -> bool:
    """peft stores saved embeddings again under the names that they have inside its wrapper."""
    plain = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
    return plain != key and plain in stored


def _converted(adapter: Adapter, model: Any, stored: LazyTensors, config: Any) -> dict[str, Any]:
    """The tensors of an adapter's file, under the names that they have in `model`."""
    routes = find_routes(model, stored, config)
    if unknown := [route.keys[0] for route in routes if not route.names]:
        raise UserError(
            f"the adapter in {adapter.path} fits its base only in part, as the base has no place for "
            f"{listed(unknown)}; name the model that it was trained on in base_model_name_or_path"
        )
    return {name: each.detach for route in routes for name, each in route.to_module(model, stored).items()}
