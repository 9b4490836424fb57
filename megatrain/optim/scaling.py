"""µP for width and CompleteP for depth, with every multiplier folded into the parameter that it follows.

Multiplying a parameter's output by f trains as multiplying its initial values and its rate by f does, with
Adam's epsilon divided by f. So the forward pass stays the architecture's own.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from megatrain.config.schema import OptimConfig
from megatrain.models.hf.roles import Role

_STD = 0.02
# The standard deviation and the rate of embeddings, by whether the output layer is tied to them.
_TABLES = {False: (1.0, 10.0), True: (_STD, 3.0)}
# A tied model starts with a logit of 0.02 times the base width for the token that it has just read.
_WIDEST_TIED_BASE = 64


@dataclass(frozen=True)
class Scale:
    rate: float = 1.0
    """The factor of `optim.lr`."""
    eps: float = 1.0
    """The factor of `optim.eps`."""
    std: float | None = None
    """The parameter is drawn with this standard deviation, or else by the architecture's initializer."""
    size: float = 1.0
    """The factor of what was drawn."""
    zero: float = 0.0
    """The stored value that acts as zero."""
    first_rows: tuple[int, float] = (0, 1.0)
    """A number of rows, and a further factor of what was drawn for them."""

    def times(self, factor: float) -> Self:
        return replace(self, rate=self.rate * factor, eps=self.eps / factor, size=self.size * factor)

    def initialize(self, drawn: Tensor) -> None:
        """Turn the architecture's initial values into µP's, in place."""
        if self.std is not None:
            drawn.normal_(std=self.std)
        if self.first_rows[0]:
            drawn[: self.first_rows[0]] *= self.first_rows[1]
        if self.size != 1:
            drawn.sub_(self.zero).mul_(self.size).add_(self.zero)


def scales_for(
    config: OptimConfig, roles: Mapping[str, Role], width: int, depth: int, orthogonalized: Collection[str]
) -> dict[str, Scale]:
    """Each parameter's scale in a model of that size. Muon updates those that are `orthogonalized`."""
    assert config.base_width
    wider, deeper = width / config.base_width, depth / (config.base_depth or depth)
    table_std, table_rate = _TABLES[any(role.scales_logits for role in roles.values())]
    scales = {}
    for name, role in roles.items():
        # The gradient at each feature falls with the width, and inside a branch with the depth too.
        scale = Scale(eps=1 / wider / (deeper if role.in_block else 1), zero=role.zero)
        if role.kind == "table":
            scale = replace(scale, std=table_std, rate=table_rate)
        elif role.kind == "matrix":
            # Muon's update has the same size per element at any width, but is of full rank.
            rate = 1 / math.sqrt(wider) if name in orthogonalized else 1 / wider
            scale = replace(scale, std=_STD / math.sqrt(wider), rate=rate)
        elif role.kind == "readout":
            scale = replace(scale, std=_STD, first_rows=(role.feature_rows, math.sqrt(wider))).times(
                1 / wider
            )
        elif role.scales_logits:
            scale = scale.times(min(config.base_width, _WIDEST_TIED_BASE) / width)
        if role.ends_branch:
            scale = replace(scale.times(1 / deeper), size=0.0)
        scales[name] = scale.times(1 / role.multiplier)
    return scales
