"""Uses of transformers' private names for weight files, fp32 tensors and grouped experts."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations import moe
from transformers.integrations.moe import _default_apply_gate, grouped_mm_experts_forward

from megatrain.models.hf.mtp import predictor_of

LazyTensors = Mapping[str, Callable[[], torch.Tensor]]


@dataclass(eq=False)
class Route:
    """The keys of a file that become some of a model's tensors: one renamed, or all of a layer's experts."""

    keys: list[str]
    names: list[str]
    """It is empty for a key that the model ignores."""
    converter: Any = None
    patterns: list[str] = field(default_factory=list)
    """The converter's pattern that each key matches."""

    def to_module(self, model: Any, stored: LazyTensors) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.names[0]: stored[self.keys[0]]()}
        converter = deepcopy(self.converter)
        for key, pattern in zip(self.keys, self.patterns, strict=True):
            converter.add_tensor(self.names[0], key, pattern, stored[key])
        return dict(_run(converter, self.names[0], model))

    def to_file(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.keys[0]: tensors[self.names[0]]}
        reverse = self.converter.reverse_transform()
        target = reverse.rename_source_key(self.names[0])[0]
        for name in self.names:
            reverse.add_tensor(target, name, reverse.rename_source_key(name)[1], tensors[name])
        parts = dict(_run(reverse, target, model))
        # The file may have older spellings than these, so parts are paired with its keys by their order.
        ours = sorted(parts, key=lambda key: (self.converter.rename_source_key(key)[1], dot_natural_key(key)))
        theirs = sorted(zip(self.patterns, self.keys, strict=True), key=lambda pair: pair[0])
        return {key: parts[part] for (_, key), part in zip(theirs, ours, strict=True)}


def find_routes(model: PreTrainedModel, keys: Iterable[str], peft_config: Any = None) -> list[Route]:
    """The route by which `from_pretrained` takes each key. A `peft_config` makes them an adapter's."""
    steps = get_model_conversion_mapping(model)
    if peft_config:
        from peft.utils.transformers_weight_conversion import build_peft_weight_mapping

        steps = build_peft_weight_mapping(steps, "default", peft_config)
    predictor = None if peft_config else predictor_of(model)
    # The whole model's steps may be confined to its decoder's names, and a prediction layer lies outside.
    of_model = _split(steps)
    of_layers = _split(get_model_conversion_mapping(_decoder(model))) if predictor else of_model
    known, prefix = model.state_dict(), model.base_model_prefix
    routes: list[Route] = []
    converted: dict[str, Route] = {}
    for key in sorted(keys, key=dot_natural_key):
        ours = predictor.name_of(key) if predictor else None
        renamings, converters = of_layers if ours else of_model
        name, pattern = rename_source_key(ours or key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = rename_source_key(ours or key, [], [], prefix, known)
        if name not in known or pattern is None:
            routes.append(Route([key], [name] if name in known else []))
            continue
        if name not in converted:
            converter = _converter_of(pattern, converters)
            targets = converter.target_patterns
            names = [name.replace(targets[0], target) for target in targets]
            routes.append(converted.setdefault(name, Route([], names, converter)))
        converted[name].keys.append(key)
        converted[name].patterns.append(pattern)
    return routes


def fp32_pattern(model: Any, more: Iterable[str]) -> re.Pattern[str]:
    """It finds the names of the tensors that the model doesn't want rounded to 16 bits."""
    patterns = [*model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict, *more]
    return build_glob_alternation(patterns)[0]


def to_file_layout(
    model: PreTrainedModel, names: Iterable[str], tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert a module's tensors as `save_pretrained` does, as they arrive. `names` says which will."""
    predictor = predictor_of(model)
    of_model = _split(_backward_steps(model))
    of_layers = _split(_backward_steps(_decoder(model))) if predictor else of_model

    def steps_of(name: str) -> tuple[list[Any], list[Any]]:
        return of_layers if predictor and predictor.key_of(name) else of_model

    def renamed(name: str) -> str:
        key = apply_renamings(name, steps_of(name)[0])
        return (predictor.key_of(key) if predictor else None) or key

    routes = {name: apply_converters(name, steps_of(name)[1]) for name in names}
    input_counts = Counter(key for key, _ in routes.values())
    arrived: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors:
        key, pattern = routes[name]
        if pattern is None:
            yield renamed(name), tensor
            continue
        arrived.setdefault(key, {})[name] = tensor
        if len(arrived[key]) == input_counts[key]:
            converter = _converter_of(pattern, steps_of(name)[1])
            for source, value in sorted(arrived.pop(key).items(), key=lambda item: dot_natural_key(item[0])):
                converter.add_tensor(key, source, routes[source][1], value)
            yield from ((renamed(each), value) for each, value in _run(converter, key, model))


def _decoder(model: PreTrainedModel) -> Any:
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _backward_steps(model: PreTrainedModel) -> list[Any]:
    # A prefix that loading strips where it finds one was not necessarily there, so none is added back.
    forward = get_model_conversion_mapping(model, add_legacy=False)
    return [step.reverse_transform() for step in reversed(forward) if not isinstance(step, PrefixChange)]


class GroupedExperts:
    """A mixin that gives Llama 4's experts the forward pass that all others have."""

    has_gate = is_transposed = True
    has_bias = has_post_expert_norm = _is_expert_parallel = False
    _apply_gate = _default_apply_gate
    forward = grouped_mm_experts_forward


@contextmanager
def traceable_groups() -> Iterator[None]:
    """PyTorch's grouped product takes fake tensors only in bf16. `transformers`' own loop takes any."""
    usual, moe._can_use_grouped_mm = moe._can_use_grouped_mm, lambda input, weight, offs: False
    try:
        yield
    finally:
        moe._can_use_grouped_mm = usual


def _split(steps: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if isinstance(step, WeightConverter)]


def _converter_of(pattern: str, converters: list[Any]) -> Any:
    return deepcopy(next(each for each in reversed(converters) if pattern in each.source_patterns))


def _run(converter: Any, target: str, model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in converter.convert(target, model=model, config=model.config).items():
        yield name, value[0] if isinstance(value, list) else value
