"""Multi-token prediction (MTP) layers, as DeepSeek-V3 has them and `transformers`' `MtpModel` runs them.

The layer at depth d takes the hidden state that the depth before gave at a token, and the embedding of the
token d ahead. Through the model's own output layer, it predicts the token after that one.

Shapes: B rows, T tokens, N targets, E features.
"""

import copy
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.kernels.packing import Ids, Packed, to_device
from megatrain.models.hf.architecture import text_backbone
from megatrain.models.hf.mtp_layouts import Layout, layout_of, respelled
from megatrain.models.spec import build_on_meta

T = TypeVar("T")


class PredictionLayer(nn.Module):
    """To engines and splits it is one more block, with one input and one output."""

    def __init__(self, decoder: Any, config: Any, index: int, has_norm: bool) -> None:
        super().__init__()
        width = config.hidden_size

        def norm() -> nn.Module:
            return type(decoder.norm)(width, eps=config.rms_norm_eps)

        self.enorm, self.hnorm = norm(), norm()
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.mtp_block = type(decoder.layers[-1])(config, index)
        self.post_norm = norm() if has_norm else None

    def forward(self, both_BT2E: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        embedded_BTE, hidden_BTE = both_BT2E.chunk(2, -1)
        hidden_BTE = self.eh_proj(torch.cat([self.enorm(embedded_BTE), self.hnorm(hidden_BTE)], -1))
        output = self.mtp_block(hidden_BTE, *args, **kwargs)
        hidden_BTE = output if torch.is_tensor(output) else output[0]
        return self.post_norm(hidden_BTE) if self.post_norm else hidden_BTE


class Predictor(nn.Module):
    """A model's `mtp`: its prediction layers, of which the first `stored` have weights in its source."""

    def __init__(self, model: Any, layout: Layout, count: int, stored: int) -> None:
        super().__init__()
        text, decoder = model.config.get_text_config(), text_backbone(model)
        self.config = announcing(text, count).get_mtp_config()
        self.layout, self.stored = layout, stored
        self.places = {own: key for k in range(count) for own, key in layout.places(k, text).items()}
        self.layers = nn.ModuleList(
            PredictionLayer(decoder, self.config, k, f"mtp.layers.{k}.post_norm." in self.places)
            for k in range(count)
        )
        for module in self.layers.modules():
            if getattr(module, "config", None) is self.config:
                module.config = text  # The choice of attention is made there, for all blocks at once.

    def key_of(self, name: str) -> str | None:
        """The family's spelling of one of these layers' names."""
        return respelled(name, self.places)

    def name_of(self, key: str) -> str | None:
        """Our spelling of a key in the family's files. It is None for a key outside these layers."""
        return key if self.key_of(key) else respelled(key, {key: own for own, key in self.places.items()})


def add_layers(model: Any, count: int, stored: int | None = None) -> Any:
    """It gives a meta model so many prediction layers."""
    if not count:
        return model
    layout = layout_of(model.config)
    assert layout is not None
    stored = count if stored is None else stored
    model.mtp = build_on_meta(lambda: Predictor(model, layout, count, stored)).train(model.training)
    blocks = text_backbone(model).layers
    path = next(name for name, module in model.named_modules() if module is blocks) + ".*."
    plan = model.tp_plan or {}
    plan |= {own: plan[name] for name in plan if (own := respelled(name, {path: "mtp.layers.*.mtp_block."}))}
    return model


def takes_layers(model: Any) -> bool:
    """Whether its blocks are like Llama's, and so can run once more on the arguments of the model's own."""
    decoder: Any = text_backbone(model)
    text = model.config.get_text_config()
    if not (hasattr(text, "rms_norm_eps") and getattr(decoder, "layers", None) and hasattr(decoder, "norm")):
        return False
    block = decoder.layers[-1]
    parts = {name for name, _ in block.named_children() if not re.search("norm|dropout", name)}
    takes = inspect.signature(block.forward).parameters
    return parts == {"self_attn", "mlp"} and "position_embeddings" in takes and not text.is_heterogeneous


def announcing(config: Any, count: int) -> Any:
    """A copy of the config that states so many layers, as servers and as `transformers` read it."""
    config = copy.deepcopy(config)
    text, layout = config.get_text_config(), layout_of(config)
    assert layout is not None
    for key in (layout.count_key, "num_mtp_layers"):
        setattr(text, key, count)
    if kinds := getattr(text, "layer_types", None):
        is_full = not {"full_attention", "linear_attention"}.isdisjoint(kinds)
        text.mtp_layer_types = ["full_attention" if is_full else kinds[-1]] * count
    if kinds := getattr(text, "mlp_layer_types", None):
        text.mtp_mlp_layer_types = kinds[-1:] * count
    return config


def predictor_of(model: Any) -> Predictor | None:
    found = getattr(model, "mtp", None)
    return found if isinstance(found, Predictor) else None


def prediction_layers(model: Any) -> list[nn.Module]:
    predictor = predictor_of(model)
    return list(predictor.layers) if predictor else []


def depth_of(name: str) -> int:
    """The depth of the layer that a module's or tensor's name lies in. It is 0 in the model itself."""
    found = re.search(r"(?:^|\.)mtp\.layers\.(\d+)\.(?:[eh]norm|eh_proj|post_norm|mtp_block)\.", name)
    return int(found[1]) + 1 if found else 0


def is_new(model: Any, name: str) -> bool:
    """Whether the name lies in a layer that this run adds."""
    predictor = predictor_of(model)
    return predictor is not None and depth_of(name) > predictor.stored


def with_layers_of(model: Any, names: Iterable[str]) -> Any:
    """The meta model with the layers that a checkpoint or an adapter of these tensors has trained."""
    return add_layers(model, max(map(depth_of, names), default=0) if layout_of(model.config) else 0)


def copied_tables(model: Any, source: Collection[str]) -> dict[str, str]:
    """The keys under which the layers' files repeat a shared table, each with that table's name.

    A layer that came from files with the keys `source` has only the copies that it had there.
    """
    if (predictor := predictor_of(model)) is None:
        return {}
    paths = {module: name for name, module in model.named_modules()}
    tables = [f"{paths[each]}.weight" for each in (model.get_input_embeddings(), model.lm_head)]
    return {
        key: table
        for k in range(len(predictor.layers))
        for pattern, table in zip(predictor.layout.copies, tables, strict=False)
        if (key := pattern.format(n=model.config.num_hidden_layers + k)) in source
        or predictor.key_of(f"mtp.layers.{k}.enorm.weight") not in source
    }


def run_with_layers(
    model: Any, forward: Callable[[], T], embed: Callable[[int], Tensor]
) -> tuple[T, list[Tensor]]:
    """The result of the model's `forward`, and each depth's hidden states. `embed` is given the depth.

    A layer takes the positions and masks that the model gave its last block of the same kind. Rotary
    attention depends only on distances, so the positions needn't be shifted with the tokens.
    """
    decoder: Any = text_backbone(model)
    seen: dict[str, Any] = {}
    kinds = getattr(decoder.config, "layer_types", None) or []
    alike = [at for at, kind in enumerate(kinds) if kind == model.mtp.config.layer_types[0]] or [-1]
    with ExitStack() as hooks:
        hooks.enter_context(decoder.norm.register_forward_hook(lambda _, __, out: seen.update(hidden=out)))
        hooks.enter_context(
            decoder.layers[alike[-1]].register_forward_pre_hook(
                lambda _, args, kwargs: seen.update(args=args[1:], kwargs=dict(kwargs)), with_kwargs=True
            )
        )
        result = forward()
    seen["kwargs"].pop("hidden_states", None)
    states = [seen["hidden"]]
    for depth, layer in enumerate(model.mtp.layers, 1):
        hidden_BTE = layer(torch.cat([embed(depth), states[-1]], -1), *seen["args"], **seen["kwargs"])
        states.append(hidden_BTE if layer.post_norm else decoder.norm(hidden_BTE))
    return result, states[1:]


def tokens_left(packed: Packed) -> Ids:
    """The number of tokens after each one in its document."""
    return np.concatenate([np.arange(end - start)[::-1] for start, end, *_ in packed.segments])


def ids_ahead(packed: Packed, depth: int) -> Tensor:
    """Each token's id so far ahead. Near a document's end it is that document's last, and has no target."""
    left_T, ids_T = tokens_left(packed), packed.input_ids_T
    return ids_T[to_device(np.arange(len(left_T)) + np.minimum(left_T, depth), ids_T.device)]


def by_depth(packed: Packed) -> Iterator[Packed]:
    """The micro-batch, and then as each depth sees it: a target's source lies so many tokens earlier.

    A target whose source would lie before its document's start is left out.
    """
    yield packed
    before_T = np.concatenate([np.arange(end - start) for start, end, *_ in packed.segments])
    for depth in itertools.count(1):
        kept = np.flatnonzero(before_T[packed.host_sources] >= depth)
        sources = packed.host_sources[kept] - depth
        kept_N, sources_N = to_device(np.stack([kept, sources]), packed.targets_N.device)
        yield replace(packed, sources_N=sources_N, targets_N=packed.targets_N[kept_N], host_sources=sources)
