"""A model as its files hold it. Each way to grow takes one and returns another, and reads no tensor."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.config.loading import merge
from megatrain.distributed.seeds import derive_seed
from megatrain.errors import UserError
from megatrain.models.hf.architecture import meta_model_of
from megatrain.models.hf.internals import LazyTensors, Route, find_routes

Reads = dict[str, Callable[[], Tensor]]
NUMBERED = re.compile(r"(.*?(?:^|\.))(\d+)(\..*)")
"""A key's first number, which is its layer's, with what comes before and after."""


class CannotGrow(UserError):
    """The reason why an architecture can't grow in some way, as a clause."""


@dataclass(frozen=True, eq=False)
class Stored:
    config: PreTrainedConfig
    tensors: LazyTensors
    trust_remote_code: bool = False

    @cached_property
    def model(self) -> Any:
        """The model on the meta device."""
        return meta_model_of(self.config, self.trust_remote_code)

    @cached_property
    def routes(self) -> list[Route]:
        return find_routes(self.model, self.tensors)

    @property
    def settings(self) -> dict[str, Any]:
        """The decoder's config. Towers have their own, and don't grow."""
        return self.config.get_text_config().to_dict()

    def with_settings(self, changes: dict[str, Any]) -> "Stored":
        """The same tensors under another decoder's config, which is built anew from its values."""
        config, text = self.config, self.config.get_text_config()
        values = self.settings | {text.attribute_map.get(key, key): value for key, value in changes.items()}
        if part := next((key for key in config.sub_configs if getattr(config, key, None) is text), None):
            values = merge(config.to_dict(), {part: None}, {part: values})
        try:
            changed = Stored(type(config).from_dict(values), self.tensors, self.trust_remote_code)
            assert changed.model is not None
        except Exception as error:  # Each architecture's validation raises in its own way.
            raise CannotGrow(f"its config doesn't take that ({' '.join(str(error).split())[:200]})") from None
        return changed

    def with_tensors(self, tensors: LazyTensors) -> "Stored":
        return Stored(self.config, tensors, self.trust_remote_code)


def drawn(shape: list[int], std: float, dtype: torch.dtype, key: str) -> Tensor:
    """Normal values that depend on the key alone, so that the same command gives the same model."""
    generator = torch.Generator().manual_seed(derive_seed("grow", key))
    return torch.empty(shape, dtype=dtype).normal_(std=std, generator=generator)
