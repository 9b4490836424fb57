"""Which of a model's layers the names in `lora.targets` stand for."""

import re
from dataclasses import dataclass, field

from torch import nn
from transformers.pytorch_utils import Conv1D

from megatrain.errors import UserError, listed

ALL_LINEAR = "all-linear"
_QKV = (("q_proj",), ("k_proj",), ("v_proj",))
# The projections in a fused weight, each with the names that it has in other architectures.
_PARTS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "Wqkv"), _QKV),
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
}
_EXPERTS_PARTS = _PARTS | {"down_proj": (("w2",),)}


@dataclass
class Targets:
    """They are in the terms of peft's config."""

    modules: list[str] | str
    excluded: str | None
    stacks: list[str] = field(default_factory=list)
    """Experts are stacked in parameters, and are no modules of their own."""
    doubled: set[str] = field(default_factory=set)
    """The stacks that were named by their two projections."""


def find_targets(model: nn.Module, names: list[str] | str, left_out: re.Pattern[str] | None) -> Targets:
    """A name that would adapt nothing, or only a part of what it means, is refused."""
    skipped = [left_out.pattern] if left_out else []
    skipped += ["score"] if hasattr(model, "score") else []  # It is new, so it trains whole.
    modules = [path for path, _ in model.named_modules() if not re.fullmatch("|".join(skipped), path)]
    unfit = [path for path in modules if _takes_no_adapter(model, path)]
    if names == ALL_LINEAR:
        shapes = {re.sub(r"\d+", r"\\d+", re.escape(path)) for path in unfit}
        return Targets(names, "|".join([*skipped, *sorted(shapes)]) or None)

    def naming(path: str) -> list[str]:
        if not isinstance(names, str):
            return [name for name in names if f".{path}".endswith(f".{name}")]
        try:
            return [names] if re.fullmatch(names, path) else []
        except re.error as error:
            raise UserError(f"lora.targets: {names!r} is no regular expression ({error})") from None

    if refused := [path for path in unfit if naming(path)]:
        raise UserError(
            f"lora.targets: the model uses {refused[0]} in a way of its own, which an adapter "
            "would break or be left out of; remove that name"
        )
    plain = {name for path in modules for name in naming(path)}
    stacks = [name for name, each in model.named_parameters() if each.ndim == 3 and ".experts." in name]
    stacks = [name for name in stacks if not re.fullmatch("|".join(skipped), name)]
    targets, fused = Targets([], "|".join(skipped) or None), []
    used = plain | ({"lm_head"} if hasattr(model, "score") else set())  # PPO's two models share the list.
    for path in [*modules, *stacks]:
        owner, _, leaf = path.rpartition(".")
        parts = (_EXPERTS_PARTS if path in stacks else _PARTS).get(leaf, ())
        by_part = [[name for each in part for name in naming(f"{owner}.{each}")] for part in parts]
        if any(by_part) and not (all(by_part) or naming(path)):
            raise UserError(
                f"lora.targets: {path} holds {', '.join(part[0] for part in parts)} in one weight; "
                f"name all of them, or {leaf}"
            )
        if found := [*naming(path), *(name for part in by_part for name in part)]:
            used.update(found)
            if path in stacks:
                targets.stacks.append(path)
                targets.doubled |= {leaf} if len(parts) == 2 and all(by_part) else set()
            elif not naming(path):
                fused.append(path)
    if idle := [name for name in ([names] if isinstance(names, str) else names) if name not in used]:
        layers = [path for path in modules if isinstance(model.get_submodule(path), nn.Linear | Conv1D)]
        known = sorted({path.rpartition(".")[2] for path in [*layers, *stacks] if path not in unfit})
        raise UserError(
            f"lora.targets: nothing that trains here is called {listed(idle)}; "
            f"this model has {', '.join(known)}"
        )
    if isinstance(names, str):
        targets.modules = [path for path in modules if naming(path)] + fused
    else:
        targets.modules = [name for name in names if name in plain] + fused
    return targets


def _takes_no_adapter(model: nn.Module, path: str) -> bool:
    """Mamba's kernels take their projections' weights, and some linear layers are no plain product."""
    (owner_path, _, leaf), layer = path.rpartition("."), model.get_submodule(path)
    owner = model.get_submodule(owner_path)
    if hasattr(owner, "A_log") and hasattr(owner, "D"):
        return leaf in ("out_proj", "x_proj", "dt_proj", "conv1d")
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return False
    try:
        return bool(layer(layer.weight.new_empty(3, layer.in_features)).shape != (3, layer.out_features))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return True
