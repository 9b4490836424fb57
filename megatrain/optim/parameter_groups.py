"""What a parameter's name and shape decide about its update."""

import math
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from megatrain.config.schema import OptimConfig
from megatrain.errors import UserError, listed


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern)


def is_decayed(name: str, shape: tuple[int, ...]) -> bool:
    """Only linear maps and tables are: no norm, bias, gain or rate, even with a row for each head."""
    *_, owner, attribute = ("." + name).split(".")
    if attribute.endswith(("bias", "scale", "gain", "_log")) or attribute == "D" or "norm" in owner.lower():
        return False
    # A layer with one output is a linear map, but a bare parameter of shape (1, 1, N) is a vector.
    return len(shape if attribute.endswith("weight") else [size for size in shape if size > 1]) > 1


def rate_factor(config: OptimConfig, name: str) -> float:
    # Sorted, so that the product's last digit doesn't depend on the order in a file.
    return math.prod(sorted(factor for pattern, factor in config.lr_scales.items() if matches(name, pattern)))


def require_matches(key: str, patterns: Iterable[str], names: Collection[str], kind: str) -> None:
    for pattern in patterns:
        if any(matches(name, pattern) for name in names):
            continue
        wider = f"*{pattern.strip('*')}*"
        hint = f"The names are {listed(names)}" if names else ""
        if any(matches(name, wider) for name in names):
            hint = f"A pattern covers the whole name: try {wider!r}"
        raise UserError(f"{key}: {pattern!r} matches no {kind}. {hint}".strip())
