"""How a model's tensors lie in its files, where they may be renamed, split, stacked or transposed."""

from functools import lru_cache

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatrain.errors import UserError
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


def owner_names(model: torch.nn.Module) -> dict[str, str]:
    """For each parameter and persistent buffer, the first name under which the model holds it."""
    first: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
