"""The coordinate check: whether activations and their changes in training keep their size as width grows."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from megatrain.building.build import build, language_spec, meta_model
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.errors import UserError
from megatrain.kernels.packing import Group
from megatrain.models.hf.architecture import with_overrides
from megatrain.models.hf.experts import find_mixtures
from megatrain.optim.optimizers import optimizer_of, set_learning_rate

# A rule that is missing shows as a power of 0.5 or more.
LIMIT = 0.3
# The rules describe small updates of a model that is far wider than its batch is long.
_TOKENS, _RATE = 8, 3e-4
_HEADS = re.compile(r"(heads|n_head)$")
_FEATURES = re.compile(r"hidden_size|intermediate_size|(n_embd|d_model|n_inner|ffn_dim|d_ssm|_rank)$")

Outputs = dict[str, Tensor]


class Activation(NamedTuple):
    """The root mean squares of an activation after training, and of its change, at each width."""

    widths: list[int]
    sizes: list[float]
    changes: list[float]
    is_router: bool

    def power(self, values: Sequence[float]) -> float:
        """The power of the width with which the values grow. It is NaN if one isn't finite."""
        if not all(map(math.isfinite, values)):
            return math.nan
        return float(np.polyfit(np.log(self.widths), np.log(np.maximum(values, 1e-30)), 1)[0])

    @property
    def holds(self) -> bool:
        """Scores start the smaller the wider the model is, and a router's first changes go with them."""
        change = self.power(self.changes)
        return self.power(self.sizes) < LIMIT and change < LIMIT and (self.is_router or change > -LIMIT)


def check_coordinates(setup: Setup, multiples: Sequence[int], steps: int) -> dict[str, Activation]:
    """Train the model at each multiple of its base width on a few random tokens. Like blocks share a name."""
    start = StartingModel.of(setup.config, chat=False, tokenizes=False)
    own = start.architecture.get_text_config().hidden_size
    base = setup.config.optim.base_width or own
    narrowest, found = resized(start.architecture, base / own), dict[str, Activation]()
    for multiple in multiples:
        before, after, routers = _train(
            replace(start, architecture=resized(narrowest, multiple)), setup, steps
        )
        for name, values in after.items():
            # With fewer outputs than there are tokens, Muon's update hasn't yet reached its full rank.
            if multiple == multiples[0] and (name in routers or values.shape[1] >= _TOKENS):
                found[name] = Activation([], [], [], name in routers)
            if name in found:
                found[name].widths.append(base * multiple)
                found[name].sizes.append(_rms(values))
                found[name].changes.append(_rms(values - before[name]))
    return found


def resized(architecture: PreTrainedConfig, factor: float) -> PreTrainedConfig:
    """The architecture with that many times the features and the heads, each head as large as before."""
    text = architecture.get_text_config()
    sizes = {key: value for key, value in text.to_dict().items() if type(value) is int and value > 0}
    keys = [key for key in sizes if _HEADS.search(key) or _FEATURES.search(key)]
    changes: dict[str, Any] = {key: max(1, round(sizes[key] * factor)) for key in keys}
    heads = getattr(text, "num_attention_heads", 0)
    if not math.isclose(heads * factor, round(heads * factor)):
        raise UserError(
            f"optim.base_width: the model has a head for every {text.hidden_size / heads:g} features, "
            "so the coordinate check needs a multiple of that"
        )
    if heads and "num_key_value_heads" in changes:
        changes["num_key_value_heads"] = math.gcd(changes["num_key_value_heads"], round(heads * factor))
    part = next((key for key in architecture.sub_configs if getattr(architecture, key, None) is text), None)
    return with_overrides(architecture, {part: changes} if part else changes)


def _train(start: StartingModel, setup: Setup, steps: int) -> tuple[Outputs, Outputs, set[str]]:
    """The activations before and after the steps, and the names of the routers among them."""
    device, vocabulary = setup.mesh.device, start.architecture.get_text_config().vocab_size
    built = build(language_spec(meta_model(start, dropout=False), start, device), setup, 1.0)
    spec, engine = built.spec, built.engine
    ids = np.random.default_rng(setup.config.seed).integers(vocabulary, size=_TOKENS)
    packed = spec.forward.pack_groups([Group(ids[:1], [ids[1:]])], device)
    in_blocks = {inner for block in spec.blocks for inner in block.modules() if list(inner.parameters())}
    names = {each: re.sub(r"\.\d+\b", ".*", name) for name, each in spec.module.named_modules()}
    routers = {each.router for each in find_mixtures(spec.module) if hasattr(each.router, "weight")}

    def activations() -> Outputs:
        seen = defaultdict[str, list[Tensor]](list)

        def note(module: Any, args: Any, output: Any) -> None:
            # A router may return its choices, which jump.
            output = args[0] @ module.weight.T if module in routers else output
            values = next(filter(torch.is_tensor, tree_leaves(output)))
            seen[names[module]].append(values.reshape(-1, values.shape[-1]).clone())

        with ExitStack() as hooks:
            for module in in_blocks:
                hooks.enter_context(module.register_forward_hook(note))
            logits = engine.infer(lambda: spec.forward.logits(packed))
        return {name: _joined(parts) for name, parts in seen.items()} | {"logits": logits}

    before = activations()
    set_learning_rate(optimizer_of(engine), _RATE)
    for _ in range(steps):
        engine.accumulate(lambda: spec.forward.next_token_loss(packed)["loss"] / (_TOKENS - 1), last=True)
        engine.reduce(torch.zeros(1, device=device))
        engine.apply()
    return before, activations(), {name for each, name in names.items() if each in routers}


def _joined(parts: list[Tensor]) -> Tensor:
    """Layers of one name may differ in size, so the columns are as many as divide them all."""
    return torch.cat([each.flatten() for each in parts]).view(
        -1, math.gcd(*(each.shape[1] for each in parts))
    )


def _rms(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt())
