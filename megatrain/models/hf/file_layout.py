"""How a model's tensors lie in its files, where they may be renamed, split, stacked or transposed."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.errors import UserError
from megatrain.models.hf.architecture import meta_model_of, with_overrides
from megatrain.models.hf.internals import LazyTensors, Route, find_routes
from megatrain.models.hf.quantized_files import require_plain


class FileLayout:
    """Some stored tensors, which can be read one at a time under the model's names."""

    def __init__(self, model: PreTrainedModel, stored: LazyTensors) -> None:
        self.stored, self.routes = stored, find_routes(model, stored)
        self._owners, self._parameters = owner_names(model), dict(model.named_parameters())
        self._convert = lru_cache(1)(lambda route: route.to_module(model, stored))
        self._places: dict[str, list[tuple[str, Route]]] = {}
        for route in self.routes:
            for name in route.names:
                self._places.setdefault(self._owners[name], []).append((name, route))

    @property
    def names(self) -> list[str]:
        """The model's tensors that are here. Tied ones appear once, under their first name."""
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return self._owners.get(name) in self._places

    def read(self, name: str) -> Tensor:
        owner = self._owners[name]
        first, *others = (self._convert(route)[each] for each, route in self._places[owner])
        if not all(torch.equal(first, other) for other in others):
            raise UserError(
                f"the model's config ties {owner} to another weight, but its files give them different "
                "values; set model.overrides.tie_word_embeddings to false"
            )
        if owner in self._parameters:
            require_plain(owner, first)
        return first


def dropped_keys(
    stored: PreTrainedConfig, overrides: dict[str, Any], keys: Collection[str], trust_remote_code: bool
) -> set[str]:
    """The keys of the parts that `model.overrides` takes out of a stored model, such as its last layers."""
    if not overrides:
        return set()
    models = (meta_model_of(each, trust_remote_code) for each in (stored, with_overrides(stored, overrides)))
    before, after = (
        {key for to in find_routes(each, keys) if to.names for key in to.keys} for each in models
    )
    return before - after


def owner_names(model: torch.nn.Module) -> dict[str, str]:
    """The first name under which the model holds each parameter and persistent buffer."""
    first: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
